"""What speculation would gain here, from measured step costs and a draft's recorded guesses."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.policy.cost_aware import CostAware, Experience
from intel_spec.decoding.policy.costs import CostCurve, probe
from intel_spec.decoding.runner import Feed, Floats, Logits, Runner, readable
from intel_spec.decoding.verification import Greedy, Guess
from intel_spec.drafting.combined import CombinedDrafter, Guesser
from intel_spec.engines.loaded import LoadedModel
from intel_spec.training.samples import Guesses, Sample

PROBED_LENGTHS = (1, 2, 4, 1, 6, 8, 1, 12, 24)
_REPEATS = 5


def measure_costs(
    target: Runner, draft: Runner, sample: Sample, repeats: int = _REPEATS
) -> list[CostCurve]:
    vocabulary = min(target.limits.vocabulary, draft.limits.vocabulary)
    return probe([target, draft], PROBED_LENGTHS, repeats, sample.inputs(vocabulary))


def last_rows(runner: Runner, text: Sequence[int], count: int) -> Logits:
    """The logits after each of the text's last tokens."""
    slot, vocabulary = runner.open(), runner.limits.vocabulary
    [logits] = runner.forward([Feed(slot, 0, readable(text, vocabulary), count)])
    runner.release(slot)
    return logits


def answer_rows(runner: Runner, sample: Sample) -> Logits:
    return last_rows(runner, sample.tokens[:-1].tolist(), sample.answer_length)


def record_guesses(draft: LoadedModel, samples: Iterable[Sample]) -> list[Guesses]:
    guesses = []
    for sample in samples:
        logits, rows = answer_rows(draft.runner, sample), range(sample.answer_length)
        best = draft.column_ids[[logits.best(row) for row in rows]]
        confidence = np.array([logits.confidence(row) for row in rows], np.float32)
        guesses.append(Guesses(sample, best, np.nan_to_num(confidence)))  # a damaged draft's is NaN
    return guesses


class _Recording(Guesser):
    """Plays a draft's guesses back. After a wrong one, those on the true text stand in."""

    def __init__(self, guesses: Guesses, cost: CostCurve) -> None:
        self._guesses = guesses
        self._cost = cost
        self._read = self._round = 0
        self.seconds = 0.0

    def backlog(self, request: DraftRequest, draft: Draft) -> int:
        return max(1, len(request.tokens) + len(draft) - self._read)

    def skip_to(self, request: DraftRequest, first: int) -> None:
        self._read = first

    def guess(self, unfinished: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        [(request, draft)], recorded = unfinished, self._guesses
        if not (self._cost.block and self._round == len(request.tokens)):
            self.seconds += self._cost(self.backlog(request, draft))
        self._round, self._read = len(request.tokens), len(request.tokens) + len(draft)
        index = self._read - len(recorded.sample.tokens)  # counted from the end
        if draft and recorded.deeper is not None:
            return [[Guess(*recorded.deeper.get((self._round, len(draft)), (-1, 0.0)))]]
        return [[Guess(int(recorded.best[index]), float(recorded.confidence[index]))]]

    def release(self, sequence: Hashable) -> None:
        """A recording holds nothing."""


def expected_speedup(
    answers: Sequence[Guesses], check: CostCurve, draft: CostCurve | None
) -> float:
    plain, fast = replay(answers, check, draft).sum(axis=0)
    return float(plain / fast) if fast else 1.0


def replay(answers: Sequence[Guesses], check: CostCurve, draft: CostCurve | None) -> Floats:
    """Gives each answer's seconds in plain decoding and under the default policy.

    With no `draft`, the policy has lookups alone.
    """
    experience, times = Experience(check, draft), []
    for answer in answers:
        text, policy = answer.sample.tokens.tolist(), CostAware(experience)
        recording = _Recording(answer, draft) if draft else None
        drafter, done = CombinedDrafter(recording), len(text) - answer.sample.answer_length + 1
        plain_seconds, seconds = (len(text) - done) * check(1), 0.0
        while done < len(text):
            request = DraftRequest(0, text[:done], len(text) - done - 1, Greedy(), policy)
            [guesses] = drafter.propose([request])
            wrong = (n for n, guess in enumerate(guesses) if guess.token != text[done + n])
            accepted = next(wrong, len(guesses))
            policy.observe(guesses, accepted)
            seconds += check(len(guesses) + 1)
            done += accepted + 1
        times.append((plain_seconds, seconds + (recording.seconds if recording else 0)))
    return np.array(times, np.float32)
