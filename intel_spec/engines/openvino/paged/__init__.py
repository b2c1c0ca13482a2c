"""OpenVINO with paged attention."""
