"""Draws the README's chart from compare.py's --speeds files. Their names become the titles.

python benchmarks/chart.py docs/speed.svg "INT8 target.json"
"""

import argparse
import json
from pathlib import Path

from compare import OURS

from intel_spec.bench.plot import plot_speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path)
    parser.add_argument("speeds", nargs="+", type=Path)
    arguments, panels = parser.parse_args(), {}
    for file in arguments.speeds:
        speeds = json.loads(file.read_text(encoding="utf-8"))
        panels[file.stem] = dict(sorted(speeds.items(), key=lambda item: -item[1]))
    plot_speeds(panels, OURS, arguments.chart)


if __name__ == "__main__":
    main()
