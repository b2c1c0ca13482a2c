"""Records one answer plainly and with speculation, and replays the two side by side as an SVG.

python benchmarks/recording.py out docs/demo.svg
"""

import argparse
import html
import itertools
import time
from pathlib import Path

from intel_spec import Session

PROMPT = "Write a Python function that merges two sorted lists."
COLUMNS, ROWS, CHARACTER, LINE, MARGIN, REST_SECONDS = 56, 17, 7.3, 15, 14, 3
Timed = list[tuple[float, str, bool]]  # each token's second, its text, and whether it was guessed


def record(session: Session, tokens: int, speculate: bool) -> Timed:
    options = {"max_new_tokens": tokens, "speculate": speculate, "use_cache": False}
    started, stream = (
        time.perf_counter(),
        session.stream([{"role": "user", "content": PROMPT}], **options),
    )
    return [(time.perf_counter() - started, each.text, bool(each.origin)) for each in stream]


def pane(title: str, timed: Timed, left: float, period: float) -> str:
    def shown(second: float, column: int, row: int, text: str, colour: str) -> str:
        return (
            f'<text x="{left + column * CHARACTER:.0f}" y="{MARGIN + LINE * (row + 1)}" '
            f'fill="{colour}">{html.escape(text).replace(" ", "&#160;")}'
            f'<animate attributeName="opacity" values="0;1" keyTimes="0;{second / period:.4f}" '
            f'calcMode="discrete" dur="{period:.2f}s" repeatCount="indefinite"/></text>'
        )

    parts, column, row = [shown(0, 0, 0, title, "#79c0ff")], 0, 2
    for second, text, is_guessed in timed:
        for number, piece in enumerate(text.split("\n")):
            if number or column + len(piece) > COLUMNS:
                column, row = 0, row + 1
            if piece.strip() and row < ROWS + 2:
                parts.append(
                    shown(second, column, row, piece, "#7ee787" if is_guessed else "#e6edf3")
                )
            column += len(piece)
    total = f"{len(timed)} tokens in {timed[-1][0]:.1f} s"
    return "\n".join([*parts, shown(timed[-1][0], len(title) + 2, 0, total, "#ffa657")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    arguments = parser.parse_args()
    with Session(arguments.bundle) as session:
        session.generate("Once upon a time", max_new_tokens=32, use_cache=False)
        plain, fast = (record(session, arguments.max_new_tokens, each) for each in (False, True))
    if any(one[1] != other[1] for one, other in itertools.zip_longest(plain, fast)):
        raise SystemExit("Speculation has changed the text")
    period, half = plain[-1][0] + REST_SECONDS, COLUMNS * CHARACTER + 2 * MARGIN
    size = f'width="{2 * half:.0f}" height="{2 * MARGIN + LINE * (ROWS + 2)}"'
    arguments.output.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">\n'
        f'<rect {size} rx="6" fill="#0d1117"/>\n{pane("Plain", plain, MARGIN, period)}\n'
        f"{pane('Speculative', fast, half + MARGIN, period)}\n</svg>\n",
        encoding="utf-8",
    )
    print(f"Plain: {plain[-1][0]:.1f} s. Speculative: {fast[-1][0]:.1f} s.")


if __name__ == "__main__":
    main()
