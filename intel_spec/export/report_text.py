"""Puts a report into words."""

from collections.abc import Sequence

from intel_spec.export.reference import TRANSFORMERS
from intel_spec.models.storage.bundle import Json

_PAYS_FROM = 1.05


def format_report(report: Json) -> str:
    lines, notes = [], dict[str, None]()
    if text := report.get("text"):
        lines.append(
            f"The target wrote {_count(text['answers'], 'answer')}, {text['tokens']} tokens"
        )
    for role, each in report["agreement"].items():
        is_independent = each["reference"] == TRANSFORMERS
        engine = "transformers" if is_independent else "intel-spec's own graph"
        lines.append(f"The {role} against its source in {engine}: {describe_agreement(each)}")
        caveat = "That checks the rounding and not the architecture, since "
        if note := each["note"]:
            notes[note if is_independent else caveat + note] = None
    lines += notes
    lines += (
        f"The {role}'s source is not compared, for lack of memory" for role in report["too_large"]
    )
    if "expected_speedup" in report:
        lines += _speed(report)
    if left_out := report["left_out"]:
        lines.append(
            f"Left out to stay within a minute: {', '.join(left_out)}. --full-report has no limit"
        )
    return "\n".join(
        [f"  {line}." for line in lines] + [f"WARNING: {w}" for w in report["warnings"]]
    )


def describe_agreement(agreement: Json) -> str:
    intervals, kl = agreement["intervals"], agreement["kl"]
    return (
        f"the same best token at {agreement['top1']:.1%} of {agreement['positions']} positions "
        f"{_between(intervals['top1'], '.0%')}, KL "
        + ("not finite" if kl is None else f"{kl:.4f} {_between(intervals['kl'], '.4f')}")
    )


def _speed(report: Json) -> list[str]:
    intervals, seconds, drafted = report["intervals"], report["check_seconds"], report["drafted"]
    checks = ", ".join(f"{n}: {_ms(seconds[n], intervals[f'check_{n}'])}" for n in seconds)
    speedup, without = report["expected_speedup"], report["expected_speedup_without_draft"]
    lines = [
        f"Measured on {_count(drafted['answers'], 'answer')} and "
        f"{_count(drafted['timings'], 'timing')}, with {report['engine'].split(';')[0]}",
        f"The draft guesses the target's token at {report['acceptance']:.0%} of positions "
        + _between(intervals["acceptance"], ".0%"),
        f"A draft step: {_ms(report['draft_step_seconds'], intervals['draft_step_seconds'])}",
        f"A target pass, by tokens: {checks}",
        f"Expected speed-up here: {speedup:.2f}x " + _between(intervals["expected_speedup"], ".2f"),
        f"From lookups alone: {without:.2f}x "
        + _between(intervals["expected_speedup_without_draft"], ".2f"),
    ]
    if speedup < _PAYS_FROM * max(without, 1):
        lines.append("This draft will not pay here. Try a smaller or a closer one, or none")
    return lines


def _count(number: int, thing: str) -> str:
    return f"1 {thing}" if number == 1 else f"{number} {thing}s"


def _between(interval: Sequence[float], form: str) -> str:
    """One measurement has no spread, and is no more certain for that."""
    low, high = interval
    return f"({low:{form}} to {high:{form}})" if low < high else "(no interval)"


def _ms(seconds: float, interval: Sequence[float]) -> str:
    return f"{1000 * seconds:.1f} ms {_between([1000 * each for each in interval], '.1f')}"
