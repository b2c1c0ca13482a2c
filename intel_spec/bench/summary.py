"""Adds runs up, for each kind of prompt and for all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import Run, Runs
from intel_spec.decoding.stats import Stats

ALL = "all prompts"


@dataclass(frozen=True)
class Row:
    """One mode on some prompts. Rates are all tokens over all seconds; other times are means."""

    tokens_per_second: float
    speedup: float | None  # of that rate, against the baseline
    slowest: float  # tokens a second, on one prompt
    fastest: float
    first_token_seconds: float
    total_seconds: float
    acceptance: float | None
    tokens_per_pass: float | None
    draft_share: float  # of the decode time
    check_share: float
    equal_texts: int  # to the baseline's
    prompts: int


Summary = dict[str, dict[str, Row]]  # by kind, then by mode


def summarize_runs(prompts: Sequence[Prompt], runs: Runs, baseline: str) -> Summary:
    groups: dict[str, list[int]] = {}
    for number, prompt in enumerate(prompts):
        groups.setdefault(prompt.kind, []).append(number)
    groups = (groups if len(groups) > 1 else {}) | {ALL: list(range(len(prompts)))}
    return {
        kind: {
            mode: _row([each[n] for n in numbers], [runs[baseline][n] for n in numbers])
            for mode, each in runs.items()
        }
        for kind, numbers in groups.items()
    }


def format_table(rows: dict[str, Row], title: str) -> str:
    header = "Tokens/s|Speed-up|By prompt|First token|Total|Accepted|A pass|Draft|Check|Equal"
    lines = ([mode, *_cells(row)] for mode, row in rows.items())
    return aligned_table([[title, *header.split("|")], *lines])


def aligned_table(lines: list[list[str]]) -> str:
    """As Markdown, aligned so that it also reads in a terminal."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cells(row: Row) -> list[str]:
    return [
        f"{row.tokens_per_second:.1f}",
        f"{row.speedup:.2f}x" if row.speedup else "",
        f"{row.slowest:.1f} to {row.fastest:.1f}",
        f"{row.first_token_seconds:.2f} s",
        f"{row.total_seconds:.2f} s",
        "" if row.acceptance is None else f"{row.acceptance:.0%}",
        f"{row.tokens_per_pass:.2f}" if row.tokens_per_pass else "",
        *(f"{share:.0%}" if share else "" for share in (row.draft_share, row.check_share)),
        f"{row.equal_texts} of {row.prompts}",
    ]


def _row(runs: list[Run], baseline: list[Run]) -> Row:
    total, base_rate = total_of(runs), total_of(baseline).tokens_per_second
    rates = [run.stats.tokens_per_second for run in runs if run.stats.decoded_tokens] or [0.0]
    decoding = total.decode_seconds or math.inf
    passes = total.target_passes - len(runs)  # the first of each run is its prefill
    return Row(
        tokens_per_second=total.tokens_per_second,
        speedup=total.tokens_per_second / base_rate if base_rate else None,
        slowest=min(rates),
        fastest=max(rates),
        first_token_seconds=total.first_token_seconds / len(runs),
        total_seconds=(total.first_token_seconds + total.decode_seconds) / len(runs),
        acceptance=total.acceptance if total.drafted_tokens else None,
        tokens_per_pass=total.decoded_tokens / passes if passes > 0 else None,
        draft_share=total.draft_seconds / decoding if total.drafted_tokens else 0.0,
        check_share=total.check_seconds / decoding,
        equal_texts=sum(a.tokens == b.tokens for a, b in zip(runs, baseline, strict=True)),
        prompts=len(runs),
    )


def total_of(runs: list[Run]) -> Stats:
    return Stats.of_series([run.stats for run in runs])
