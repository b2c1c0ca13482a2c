"""Measures a finished bundle: is it right, and will its draft pay?"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from intel_spec.decoding.runner import Runner
from intel_spec.export.trial import load_for_measuring
from intel_spec.models.bundle import Bundle, Json
from intel_spec.models.sources import Source
from intel_spec.training.estimate import (
    answer_rows,
    expected_speedup,
    measure_costs,
    record_guesses,
)
from intel_spec.training.inference import answer_logits, in_float32, load_checkpoint
from intel_spec.training.samples import Sample, acceptance

_PAYS_FROM = 1.05
_AGREEMENT_SAMPLES = 4
# Mean KL from the source, in nats: several times what rounding costs even a small model.
_SUSPECT_KL = {"int4": 1.5, "w8a8": 1.5, "int8": 0.05, "bf16": 0.05, "fp16": 0.05, "fp32": 0.05}


def make_report(
    bundle: Bundle, checkpoints: Mapping[str, Source], samples: list[Sample], trusted: bool
) -> Json:
    """`checkpoints` has the source of each model that this export converted, by role."""
    report: Json = {"agreement": {}, "warnings": []}
    compared = samples[:_AGREEMENT_SAMPLES]
    # Sources first, so that none is in memory beside the exported target.
    expected = {role: _source_logits(source, compared) for role, source in checkpoints.items()}
    target = load_for_measuring(bundle.target, trusted)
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
    if bundle.draft and not bundle.draft.is_translated:
        draft = load_for_measuring(bundle.draft, trusted, drafts=True)
        guesses = record_guesses(draft, samples)
        check, step = measure_costs(target.runner, draft.runner, samples[0])
        report |= {
            "engine": str(target.engine),
            "acceptance": acceptance(guesses),
            "draft_step_seconds": step(1),
            "check_seconds": {str(tokens): check(tokens) for tokens in (1, 4, 8)},
            "expected_speedup": expected_speedup(guesses, check, step),
            "expected_speedup_without_draft": expected_speedup(guesses, check, None),
        }
    return report


def format_report(report: Json) -> str:
    lines = [
        f"The {role} against its source: {_describe(each)}"
        for role, each in report["agreement"].items()
    ]
    if "expected_speedup" in report:
        checks = ", ".join(
            f"{n}: {1000 * each:.1f} ms" for n, each in report["check_seconds"].items()
        )
        speedup, without = report["expected_speedup"], report["expected_speedup_without_draft"]
        lines += [
            f"Measured with {report['engine'].split(';')[0]}",
            f"The draft guesses the target's token at {report['acceptance']:.0%} of positions",
            f"A draft step: {1000 * report['draft_step_seconds']:.1f} ms",
            f"A target pass, by tokens: {checks}",
            f"Expected speed-up here: {speedup:.2f}x ({without:.2f}x from lookups alone)",
        ]
        if speedup < _PAYS_FROM * max(without, 1):
            lines.append("This draft will not pay here. Try a smaller or a closer one, or none")
    return "\n".join(
        [f"  {line}." for line in lines] + [f"WARNING: {w}" for w in report["warnings"]]
    )


def _describe(agreement: Json) -> str:
    kl = "not finite" if agreement["kl"] is None else f"{agreement['kl']:.4f}"
    return f"the same best token at {agreement['top1']:.1%} of positions, KL {kl}"


def _source_logits(source: Source, samples: Sequence[Sample]) -> torch.Tensor:
    model = load_checkpoint(source)
    with in_float32(model):
        return torch.cat([answer_logits(model, sample) for sample in samples])


def _agreement(runner: Runner, samples: Sequence[Sample], expected: torch.Tensor) -> Json:
    rows = []
    for sample in samples:
        logits = answer_rows(runner, sample)
        rows += [logits.row(row) for row in range(sample.answer_length)]
    actual, expected = torch.from_numpy(np.array(rows)).log_softmax(-1), expected.log_softmax(-1)
    kl = float((expected.exp() * (expected - actual)).sum(-1).mean())
    top1 = float((actual.argmax(-1) == expected.argmax(-1)).float().mean())
    return {"top1": top1, "kl": max(kl, 0.0) if math.isfinite(kl) else None}
