"""Has the target write text, for calibration, training and the report."""
