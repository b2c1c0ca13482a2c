"""Bar charts of decode speed."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from intel_spec.errors import UsageError

_FORMATS = (".png", ".svg", ".pdf")
_OURS, _OTHERS = "#0068b5", "#a7b0b8"
_COLUMNS = 2


def check_plot(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise UsageError(f"Cannot plot to {file}. End its name in {' or '.join(_FORMATS)}.")
    if not os.access(file.parent, os.W_OK) or not file.parent.is_dir() or file.is_dir():
        raise UsageError(f"Cannot write {file}. Name a file in a folder that you can write to.")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("A plot needs matplotlib. Install intel-spec's bench extra.")


def plot_speeds(panels: Mapping[str, Mapping[str, float]], highlight: str, file: Path) -> None:
    """A panel for each title, and in it a bar for each mode's tokens a second."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns, rows = min(len(panels), _COLUMNS), -(-len(panels) // _COLUMNS)
    height = 0.9 + 0.3 * max(map(len, panels.values()))
    # Titles are the user's own words, so a dollar sign is not mathematics.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure((4.8 * columns, height * rows), layout="constrained")
        for number, (title, speeds) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            colours = [_OURS if mode == highlight else _OTHERS for mode in speeds]
            bars = axes.barh(list(speeds), list(speeds.values()), color=colours)
            axes.bar_label(bars, fmt="%.1f", padding=3)
            axes.set(title=title, xlabel="Decoded tokens a second", xmargin=0.15)
            axes.invert_yaxis()
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(file, dpi=120)
