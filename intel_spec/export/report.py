"""Measures a finished bundle: is it right, and will its draft pay?"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from intel_spec.backends.loaded import LoadedModel
from intel_spec.decoding.runner import Floats, Runner, log_softmax
from intel_spec.export.conversion.job import Job
from intel_spec.export.planning.options import ExportOptions
from intel_spec.export.reference import source_logits
from intel_spec.export.trial import load_for_measuring, load_head_for_measuring
from intel_spec.models.bundle import Bundle, Json
from intel_spec.models.heads.folders import head_in
from intel_spec.training.estimate import answer_rows, measure_costs, record_guesses, replay
from intel_spec.training.heads.recording import record_head_guesses
from intel_spec.training.samples import Sample

_PAYS_FROM = 1.05
# For a quick report and a full one.
_AGREEMENT_SAMPLES, _TIMINGS = {False: 2, True: 4}, {False: 3, True: 5}
_RESAMPLES, _PERCENTILES = 1000, (5, 95)
# Mean KL from the source, in nats: several times what rounding costs even a small model.
_SUSPECT_KL = {
    "int4": 1.5,
    "w8a8": 1.5,
    "fp8": 1.5,
    "int8": 0.05,
    "bf16": 0.05,
    "fp16": 0.05,
    "fp32": 0.05,
}


def make_report(
    bundle: Bundle, jobs: Mapping[str, Job], samples: list[Sample], options: ExportOptions
) -> Json:
    """`jobs` has that of each model which this export converted, by role."""
    report: Json = {"agreement": {}, "warnings": []}
    compared, trusted = (
        samples[: _AGREEMENT_SAMPLES[options.full_report]],
        options.trust_remote_code,
    )
    # Sources first, so that none is in memory beside the exported target.
    expected = {role: source_logits(job, compared) for role, job in jobs.items()}
    head = bundle.draft and head_in(bundle.draft, bundle.target)
    target = load_for_measuring(bundle.target, trusted, taps=head.taps if head else ())
    for role, logits in expected.items():
        folder = bundle.draft if role == "draft" and bundle.draft else bundle.target
        model = target if role == "target" else load_for_measuring(folder, trusted)
        agreement = report["agreement"][role] = _agreement(model.runner, compared, logits)
        weight_format = bundle.manifest[role]["quantization"]["weight_format"]
        agreement["suspect"] = (
            agreement["kl"] is None or agreement["kl"] > _SUSPECT_KL[weight_format]
        )
        if agreement["suspect"]:
            report["warnings"].append(
                f"The exported {role} strays far from its source ({_describe(agreement)}), and "
                "may write nonsense. Export it again, at a higher precision if this repeats."
            )
    if bundle.draft and not bundle.draft.is_translated and (target.runner.limits.rolls_back):
        draft = (
            load_head_for_measuring(bundle.draft, head, target)
            if head
            else load_for_measuring(bundle.draft, trusted, drafts=True)
        )
        report |= _speed(target, draft, samples, _TIMINGS[options.full_report])
    return report


def format_report(report: Json) -> str:
    lines = [
        f"The {role} against its source: {_describe(each)}"
        for role, each in report["agreement"].items()
    ]
    if "expected_speedup" in report:
        intervals, seconds = report["intervals"], report["check_seconds"]
        checks = ", ".join(f"{n}: {_ms(seconds[n], intervals[f'check_{n}'])}" for n in seconds)
        speedup, without = report["expected_speedup"], report["expected_speedup_without_draft"]
        lines += [
            f"Measured with {report['engine'].split(';')[0]}",
            f"The draft guesses the target's token at {report['acceptance']:.0%} of positions "
            + _between(intervals["acceptance"], ".0%"),
            f"A draft step: {_ms(report['draft_step_seconds'], intervals['draft_step_seconds'])}",
            f"A target pass, by tokens: {checks}",
            f"Expected speed-up here: {speedup:.2f}x "
            + _between(intervals["expected_speedup"], ".2f"),
            f"From lookups alone: {without:.2f}x "
            + _between(intervals["expected_speedup_without_draft"], ".2f"),
        ]
        if speedup < _PAYS_FROM * max(without, 1):
            lines.append("This draft will not pay here. Try a smaller or a closer one, or none")
    return "\n".join(
        [f"  {line}." for line in lines] + [f"WARNING: {w}" for w in report["warnings"]]
    )


def ratio_and_interval(above: ArrayLike, below: ArrayLike) -> tuple[float, list[float]]:
    """Divides the sums, and finds by resampling the terms where nine in ten such ratios lie."""
    terms = np.array([above, below], np.float64)
    picks = np.random.default_rng(0).integers(terms.shape[1], size=(_RESAMPLES, terms.shape[1]))
    if not terms[1].any():
        return 1.0, [1.0, 1.0]
    tops, bottoms = terms[:, picks].sum(axis=2)
    ratios = tops[bottoms > 0] / bottoms[bottoms > 0]
    return float(terms[0].sum() / terms[1].sum()), np.percentile(ratios, _PERCENTILES).tolist()


def _speed(target: LoadedModel, draft: LoadedModel, samples: list[Sample], timings: int) -> Json:
    costs = [measure_costs(target.runner, draft.runner, samples[0], 1) for _ in range(timings)]
    check, step = sorted(costs, key=lambda pair: pair[0](4) / pair[0](1))[timings // 2]
    guesses = (
        record_head_guesses(target, draft, step, samples)
        if draft.head
        else record_guesses(draft, samples)
    )
    hits = [each.hits for each in guesses]
    figures = {
        "acceptance": ratio_and_interval(list(map(np.sum, hits)), list(map(len, hits))),
        "expected_speedup": ratio_and_interval(*replay(guesses, check, step).T),
        "expected_speedup_without_draft": ratio_and_interval(*replay(guesses, check, None).T),
        "draft_step_seconds": _spread([each(1) for _, each in costs]),
    }
    checks = {str(n): _spread([each(n) for each, _ in costs]) for n in (1, 4, 8)}
    named = figures | {f"check_{tokens}": each for tokens, each in checks.items()}
    return {name: value for name, (value, _) in figures.items()} | {
        "engine": str(target.engine),
        "check_seconds": {tokens: value for tokens, (value, _) in checks.items()},
        "intervals": {name: interval for name, (_, interval) in named.items()},
    }


def _spread(times: list[float]) -> tuple[float, list[float]]:
    return float(np.median(times)), [min(times), max(times)]


def _agreement(runner: Runner, samples: Sequence[Sample], expected: Floats) -> Json:
    rows = []
    for sample in samples:
        logits = answer_rows(runner, sample)
        rows += [logits.row(row) for row in range(sample.answer_length)]
    with np.errstate(all="ignore"):  # a broken export is what this looks for
        actual, due, ones = log_softmax(np.array(rows)), log_softmax(expected), np.ones(len(rows))
        kl, kls = ratio_and_interval((np.exp(due) * (due - actual)).sum(axis=1).clip(0), ones)
    top1, tops = ratio_and_interval(actual.argmax(axis=1) == due.argmax(axis=1), ones)
    if not math.isfinite(kl):
        return {"top1": top1, "kl": None, "intervals": {"top1": tops}}
    return {"top1": top1, "kl": kl, "intervals": {"top1": tops, "kl": kls}}


def _describe(agreement: Json) -> str:
    intervals, kl = agreement["intervals"], agreement["kl"]
    return (
        f"the same best token at {agreement['top1']:.1%} of positions "
        f"{_between(intervals['top1'], '.0%')}, KL "
        + ("not finite" if kl is None else f"{kl:.4f} {_between(intervals['kl'], '.4f')}")
    )


def _between(interval: Sequence[float], form: str) -> str:
    return f"({interval[0]:{form}} to {interval[1]:{form}})"


def _ms(seconds: float, interval: Sequence[float]) -> str:
    return f"{1000 * seconds:.1f} ms {_between([1000 * each for each in interval], '.1f')}"
