"""Measures a finished bundle: is it right, and will its draft pay?"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from intel_spec.decoding.policy.costs import CostCurve, seconds_of
from intel_spec.decoding.runner import Floats, Runner, log_softmax
from intel_spec.engines.loaded import LoadedModel
from intel_spec.export.base.budget import Budget, OutOfTime
from intel_spec.export.conversion.facts import read_facts
from intel_spec.export.conversion.job import Job
from intel_spec.export.planning.options import ExportOptions
from intel_spec.export.reference import source_logits
from intel_spec.export.report_text import describe_agreement
from intel_spec.export.writing.corpus import Corpus
from intel_spec.export.writing.trial import load_for_measuring, load_head_for_measuring
from intel_spec.hardware.memory import free_memory
from intel_spec.models.head_folders import head_in
from intel_spec.models.storage.bundle import Bundle, Json
from intel_spec.progress import meter, say
from intel_spec.training.estimate import (
    PROBED_LENGTHS,
    answer_rows,
    last_rows,
    measure_costs,
    record_guesses,
    replay,
)
from intel_spec.training.heads.recording import record_head_guesses
from intel_spec.training.samples import Sample

_SECONDS = 55  # the rest of the minute is for a step that ends late
# Each step may take this share of the time that is left when it begins.
_LOADING, _WRITING, _COMPARING, _TIMING = 0.7, 0.3, 0.75, 0.7
_READING = 0.25  # of a comparison's time, for the exported side
_COMPARING_PASSES = 6  # a comparison costs at least this many of the exported model's passes
_ANSWER_TOKENS, _FEWEST_ANSWER_TOKENS, _PACING_TOKENS = 48, 8, 8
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
    bundle: Bundle, jobs: Mapping[str, Job], corpus: Corpus, options: ExportOptions
) -> Json:
    """`jobs` has that of each model which this export converted, by role."""
    with meter(None if options.full_report else _SECONDS, "s") as advance:
        budget = Budget.of(math.inf if options.full_report else _SECONDS, advance)
        return _Measurer(bundle, corpus, options, budget).run(jobs)


class _Measurer:
    def __init__(
        self, bundle: Bundle, corpus: Corpus, options: ExportOptions, budget: Budget
    ) -> None:
        self._bundle, self._corpus, self._budget = bundle, corpus, budget
        self._is_full, self._trusted = options.full_report, options.trust_remote_code
        self._head = bundle.draft and head_in(bundle.draft, bundle.target)
        self._report: Json = {"agreement": {}, "warnings": [], "left_out": [], "too_large": []}

    def run(self, jobs: Mapping[str, Job]) -> Json:
        """Whether the target is right comes first, and whether the draft is, last."""
        with self._unless_late("all figures"):
            samples = self._measure_target(jobs.get("target"))
            if (job := jobs.get("draft")) and self._bundle.draft:
                with self._unless_late("the draft's agreement"):
                    with self._budget.enforced():
                        draft = load_for_measuring(self._bundle.draft, self._trusted)
                    self._compare("draft", job, draft.runner, samples, self._budget)
        return self._report

    @contextlib.contextmanager
    def _unless_late(self, figures: str) -> Iterator[None]:
        try:
            yield
        except OutOfTime:
            self._report["left_out"].append(figures)

    def _measure_target(self, job: Job | None) -> list[Sample]:
        """Returns its answers."""
        samples, draft = self._corpus.held_out() if self._is_full else [], self._bundle.draft
        self._corpus.unload()
        say("  loading the target")
        with self._budget.part(_LOADING).enforced():
            taps = self._head.taps if self._head else ()
            target = load_for_measuring(self._bundle.target, self._trusted, taps=taps)
        cost = _pace(target.runner, self._budget.part(_WRITING))
        samples = samples or self._write(target.runner, cost)
        tokens = sum(each.answer_length for each in samples)
        self._report["text"] = {"answers": len(samples), "tokens": tokens}
        if job:
            with self._unless_late("the target's agreement"):
                budget = self._budget.part(_COMPARING if draft else 1)
                budget.require(_COMPARING_PASSES * cost(len(samples[0].tokens)))
                self._compare("target", job, target.runner, samples, budget)
        if draft and not draft.is_translated and target.runner.limits.rolls_back:
            say("  timing the draft")
            with self._unless_late("the draft's acceptance and speed-up"):
                self._report |= self._speed(target, cost, samples)
        return samples

    def _write(self, runner: Runner, cost: CostCurve) -> list[Sample]:
        """A slow model gets fewer prompts, and then shorter answers."""
        budget, prompts = self._budget.part(_WRITING), self._corpus.short_prompts()

        def seconds(tokens: int) -> float:
            return cost(sum(map(len, prompts))) + tokens * cost(len(prompts))

        while len(prompts) > 1 and seconds(_ANSWER_TOKENS) > budget.left:
            prompts.pop()
        budget.require(seconds(_FEWEST_ANSWER_TOKENS))
        say("  the target writes")
        step = cost(len(prompts))
        samples = self._corpus.answers(runner, prompts, _ANSWER_TOKENS, lambda: budget.left > step)
        if not samples:
            raise OutOfTime
        return samples

    def _speed(self, target: LoadedModel, cost: CostCurve, samples: list[Sample]) -> Json:
        folder, budget = self._bundle.draft, self._budget.part(_TIMING)
        assert folder
        with budget.enforced():
            draft = (
                load_head_for_measuring(folder, self._head, target)
                if self._head
                else load_for_measuring(folder, self._trusted, drafts=True)
            )
        reading = cost(len(samples[0].tokens))
        timing = reading + sum(map(cost, PROBED_LENGTHS))
        budget.require(timing + reading)
        costs = [
            measure_costs(target.runner, draft.runner, samples[0], 1)
            for _ in budget.part(0.6).paced(range(_TIMINGS[self._is_full]), 0)
        ]
        check, step = sorted(costs, key=lambda pair: pair[0](4) / pair[0](1))[len(costs) // 2]
        in_time = budget.paced(samples, 0)
        guesses = (
            record_head_guesses(target, draft, step, in_time)
            if draft.head
            else record_guesses(draft, in_time)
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
            "drafted": {"answers": len(guesses), "timings": len(costs)},
        }

    def _compare(
        self, role: str, job: Job, runner: Runner, samples: list[Sample], budget: Budget
    ) -> None:
        if read_facts(job.source).stored_bytes > free_memory():
            self._report["too_large"].append(role)
            return
        say(f"  comparing the {role} with its source")
        compared = budget.part(_READING).paced(samples[: _AGREEMENT_SAMPLES[self._is_full]], 0)
        logits = [_rows(runner, each) for each in compared]
        reference = source_logits(job, samples[: len(logits)], budget)
        actual = np.concatenate(logits[: len(reference.logits)])
        agreement = _agreement(actual, np.concatenate(reference.logits))
        agreement |= {"positions": len(actual), "reference": reference.engine}
        limit = _SUSPECT_KL[self._bundle.manifest[role]["quantization"]["weight_format"]]
        is_suspect = agreement["kl"] is None or agreement["intervals"]["kl"][0] > limit
        self._report["agreement"][role] = agreement | {
            "note": reference.note,
            "suspect": is_suspect,
        }
        if is_suspect and role == "draft":  # a target that strays fails the export
            self._report["warnings"].append(
                f"The exported draft strays far from its source ({describe_agreement(agreement)}). "
                "That leaves the text as it is, and costs speed. Export it at a higher precision."
            )


def _pace(runner: Runner, budget: Budget) -> CostCurve:
    """Finds what a pass costs, from passes so short that their own cost is known beforehand."""
    seconds = {1: 0.0}
    for tokens in 1, min(_PACING_TOKENS, runner.limits.context):
        budget.require(tokens * seconds[1])
        for _ in budget.paced(range(2), 0):  # the first may compile, or page the weights in
            seconds[tokens] = seconds_of(
                functools.partial(last_rows, runner, range(tokens), tokens)
            )
    return CostCurve(seconds)


def _rows(runner: Runner, sample: Sample) -> Floats:
    logits = answer_rows(runner, sample)
    return np.array([logits.row(row) for row in range(sample.answer_length)])


def ratio_and_interval(above: ArrayLike, below: ArrayLike) -> tuple[float, list[float]]:
    """Divides the sums, and finds by resampling the terms where nine in ten such ratios lie."""
    terms = np.array([above, below], np.float64)
    picks = np.random.default_rng(0).integers(terms.shape[1], size=(_RESAMPLES, terms.shape[1]))
    if not terms[1].any():
        return 1.0, [1.0, 1.0]
    tops, bottoms = terms[:, picks].sum(axis=2)
    ratios = tops[bottoms > 0] / bottoms[bottoms > 0]
    return float(terms[0].sum() / terms[1].sum()), np.percentile(ratios, _PERCENTILES).tolist()


def _spread(times: list[float]) -> tuple[float, list[float]]:
    return float(np.median(times)), [min(times), max(times)]


def _agreement(rows: Floats, expected: Floats) -> Json:
    with np.errstate(all="ignore"):  # a broken export is what this looks for
        actual, due, ones = log_softmax(rows), log_softmax(expected), np.ones(len(rows))
        kl, kls = ratio_and_interval((np.exp(due) * (due - actual)).sum(axis=1).clip(0), ones)
    top1, tops = ratio_and_interval(actual.argmax(axis=1) == due.argmax(axis=1), ones)
    if not math.isfinite(kl):
        return {"top1": top1, "kl": None, "intervals": {"top1": tops}}
    return {"top1": top1, "kl": kl, "intervals": {"top1": tops, "kl": kls}}
