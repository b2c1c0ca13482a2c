"""What speculation would gain here, from measured step costs and a draft's recorded guesses."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from intel_spec.backends.loaded import LoadedModel
from intel_spec.decoding.lookahead import MAX_DRAFT, dynamic
from intel_spec.decoding.runner import Feed, Logits, Runner, Slot
from intel_spec.decoding.verification import Guess
from intel_spec.export.samples import Guesses, Sample

_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, MAX_DRAFT + 1)
_REPEATS = 5
_DRAFT_STEPS = 3


@dataclass(frozen=True)
class StepCosts:
    draft_seconds: float
    check_seconds: dict[int, float]  # by the number of tokens in the target's pass

    def check(self, tokens: int) -> float:
        return float(np.interp(tokens, list(self.check_seconds), list(self.check_seconds.values())))


def measure_costs(target: Runner, draft: Runner, sample: Sample) -> StepCosts:
    """The two take turns, as they do in decoding, where each evicts the other's weights."""
    context = min(target.limits.context, draft.limits.context)
    widths = [width for width in _WIDTHS if width <= context // 2]
    vocabulary = min(target.limits.vocabulary, draft.limits.vocabulary)
    tokens = sample.inputs(vocabulary)[: context - max(widths[-1], _DRAFT_STEPS)]
    slots = {runner: runner.open() for runner in (target, draft)}
    for runner, slot in slots.items():
        runner.forward([Feed(slot, 0, tokens)])

    checks, steps = defaultdict(list), []
    for width in widths * _REPEATS:
        for step in range(_DRAFT_STEPS):
            steps.append(_time(draft, slots[draft], len(tokens) + step, tokens[-1:]))
        checks[width].append(_time(target, slots[target], len(tokens), tokens[-1:] * width))
    for runner, slot in slots.items():
        runner.release(slot)
    medians = {width: statistics.median(times) for width, times in checks.items()}
    return StepCosts(statistics.median(steps), medians)


def _time(runner: Runner, slot: Slot, start: int, tokens: list[int]) -> float:
    started = time.perf_counter()
    [logits] = runner.forward([Feed(slot, start, tokens, len(tokens))])
    logits.confidence(0)  # also waits for the device
    return time.perf_counter() - started


def answer_rows(runner: Runner, sample: Sample) -> Logits:
    slot, tokens = runner.open(), sample.inputs(runner.limits.vocabulary)
    [logits] = runner.forward([Feed(slot, 0, tokens, sample.answer_length)])
    runner.release(slot)
    return logits


def record_guesses(draft: LoadedModel, samples: Sequence[Sample]) -> list[Guesses]:
    guesses = []
    for sample in samples:
        logits, rows = answer_rows(draft.runner, sample), range(sample.answer_length)
        best = draft.column_ids[[logits.best(row) for row in rows]]
        confidence = np.array([logits.confidence(row) for row in rows], np.float32)
        guesses.append(Guesses(best == sample.top_ids[:, 0], confidence))
    return guesses


def expected_speedup(guesses: Sequence[Guesses], costs: StepCosts) -> float:
    """Replays the default policy. After a wrong guess, the recorded confidences stand in."""
    tokens, seconds = 0, 0.0
    for answer in guesses:
        policy, position, length = dynamic(), 1, len(answer.correct)
        while position < length:
            draft: list[Guess] = []
            while position + len(draft) < length - 1 and policy.wants_more(draft):
                draft.append(Guess(0, float(answer.confidence[position + len(draft)])))
            accepted = int(answer.correct[position : position + len(draft)].cumprod().sum())
            policy.observe(draft, accepted)
            seconds += len(draft) * costs.draft_seconds + costs.check(len(draft) + 1)
            position += accepted + 1
        tokens += length - 1
    return tokens * costs.check(1) / seconds if tokens else 1.0
