"""The default lookahead: draft one more token only while tokens per second are expected to rise.

Time is priced at the recent rate of tokens per second. A guess is worth the chance that it and all
before it are accepted, less the price of drafting and checking it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from intel_spec.decoding.lookahead import MAX_DRAFT, RECENT_TOKENS, Action, Hints, Situation
from intel_spec.decoding.policy.chances import LONG_MEMORY, PRIOR_WEIGHT, Chances, Tally
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.verification import FREE_ORIGINS, Guess

PROBE_SHARE = 0.02  # of the time, at most, goes to finding out whether drafting pays again
_PROBE_ANSWER_SHARE = 0.05  # and no probe takes more than this of an answer's time so far
_FIRST_ACCEPTANCE = 0.65
_RECENT_PRIOR_WEIGHT = 3.0
_SHORT_MEMORY = 0.95  # for each guess
_KEPT_AFTER_PROBE = 0.2  # of the recent failures, once a probe has succeeded
_RATE_MEMORY = 0.85  # for each round
_RESCUE = 0.45  # where a hint is wrong, the model is right this often, relative to usual
_MOST_FORESEEN = 7
_HORIZON = 128  # the most tokens over which catching up may be paid back
_FIRST_LENGTH, _LENGTH_MEMORY = 48, 0.7  # of answers
_LONGEST_SHARED_READING = 512  # the draft reads in one go, and the other streams wait for it
_RECENT_WORTH = 0.7  # of the saving that remains when the model sees only recent text
# Guesses in a full batch barely pay, so a curve that is off by a tenth would turn them into a loss.
_BATCH_MARGIN = 0.3


@dataclass
class Experience:
    """What a model has learned about its costs and its guesses. It outlives each call."""

    check: CostCurve
    draft: CostCurve | None
    reads_ahead: bool = True  # whether its draft can read foreseen tokens in the same step
    model_hits: Tally = field(default_factory=Tally)
    chances: Chances = field(default_factory=Chances)
    answer_lengths: Tally = field(default_factory=Tally)  # tokens as hits, and answers as tries
    probe_seconds: float = 0.0  # saved up


class CostAware:
    """This lookahead drafts a chain for as long as each guess is expected to pay."""

    longest_match: int | None = None
    rivals = 0
    remembers = True

    def __init__(self, experience: Experience, looks_up: bool = True) -> None:
        self.looks_up = looks_up
        self._known = experience
        self._recent = max(1, RECENT_TOKENS // experience.check.stride)  # as backlogs count
        self._recent_hits = Tally()
        self._tokens = self._seconds = 0.0  # in recent rounds, by the cost curves
        self._draft_seconds = 0.0  # in this round
        self._answer_seconds = 0.0
        self._decoded = 0
        self._batch = 1
        self._probing = False

    def next_action(self, situation: Situation) -> Action | None:
        self._batch = situation.batch
        length, hint, backlog = len(situation.draft), situation.hint, situation.backlog
        room = min(situation.limit, MAX_DRAFT) - length
        alive = self._survival(situation.draft)[-1]
        hinted = self._known.chances.of(hint) if hint else 0.0
        values: dict[Action | None, float] = {None: 0.0}
        if hint:
            values["lookup"] = self._value(length, room, alive, hinted, False, bool(backlog))
        if backlog and (reading := self._best_reading(backlog, situation)):
            usual = self._acceptance()
            helped = max(usual, hinted + (1 - hinted) * _RESCUE * usual)
            values[reading] = self._value(length, room, alive, helped, True, True)
        source = max(values, key=values.__getitem__)
        if source is None and not length and backlog and self._start_probe(backlog, situation):
            source = "model" if backlog <= self._recent else "recent"
        if source in ("model", "recent") and not (self._block() and self._draft_seconds):
            self._draft_seconds += self._step()
        return source

    def foresee(self, draft: Sequence[Guess], limit: int, hints: Hints) -> list[int]:
        path, chance, reading = list(draft), 1.0, self._known.draft
        most = min(limit - 1, MAX_DRAFT - 1, len(draft) + _MOST_FORESEEN)
        if not self._known.reads_ahead:
            return []
        while reading and not self._probing and len(path) < most and (hint := hints(path)):
            chance *= self._known.chances.of(hint)
            fed = 1 + len(path) - len(draft)
            seconds = (reading(fed + 1, self._batch) - reading(fed, self._batch)) / self._batch
            if chance * self._step() <= seconds:
                break
            self._draft_seconds += seconds
            path.append(hint)
        return [guess.token for guess in path[len(draft) :]]

    def revise(self, guess: Guess, hint: Guess | None) -> Guess:
        if hint and hint.token == guess.token:
            return guess.seconded(hint)
        return max(guess, hint, key=self._known.chances.of) if hint and not self._probing else guess

    def finish(self, draft: Sequence[Guess], limit: int, hints: Hints) -> list[Guess]:
        if self._probing:
            return list(draft)
        price, gain, values = self._price(), 0.0, []
        for length, alive in enumerate(self._survival(draft)):
            gain += alive
            values.append(gain - price * self._check(length))
        return list(draft[: values.index(max(values))])

    def observe(self, draft: Sequence[Guess], accepted: int) -> None:
        for index, guess in enumerate(draft[: accepted + 1]):
            self._learn(guess, index < accepted)
        self._end_round(len(draft), accepted)

    def _learn(self, guess: Guess, hit: bool) -> None:
        if self._probing and hit:
            self._recent_hits.fade(_KEPT_AFTER_PROBE)
            self._probing = False
        self._known.chances.learn(guess, hit)
        if guess.origin not in FREE_ORIGINS:
            self._known.model_hits.add(hit, LONG_MEMORY)
            self._recent_hits.add(hit, _SHORT_MEMORY)

    def _end_round(self, checked: int, accepted: int) -> None:
        known = self._known
        if not self._answer_seconds:
            known.answer_lengths.add(False, _LENGTH_MEMORY)
        self._decoded += accepted + 1
        known.answer_lengths.hits += accepted + 1
        seconds = self._check(checked) + self._draft_seconds
        if not self._draft_seconds:
            known.probe_seconds += PROBE_SHARE * seconds
        self._answer_seconds += seconds
        self._tokens = _RATE_MEMORY * self._tokens + accepted + 1
        self._seconds = _RATE_MEMORY * self._seconds + seconds
        self._draft_seconds, self._probing = 0.0, False

    def _value(
        self, length: int, room: int, alive: float, chance: float, asks: bool, has_model: bool
    ) -> float:
        """Of one more guess, which `asks` the model or not, with its best number of later ones."""
        price, paid, block = self._price(), self._check(length), self._block()
        later, step = (self._acceptance(), self._step()) if has_model else (chance, 0.0)
        if block and has_model:
            room, step = max(1, min(room, block - length)), 0.0 if self._draft_seconds else step
        best, gain, seconds = float("-inf"), 0.0, step * asks
        for count in range(1, room + 1):
            alive *= chance
            step = 0.0 if block and seconds else step
            gain += alive - price * seconds
            best = max(best, gain - price * (self._check(length + count) - paid))
            chance, seconds = later, step
            if alive * chance < price * seconds:
                break
        return best

    def _best_reading(self, backlog: int, situation: Situation) -> Action | None:
        """How much catching up the rest of the answer can pay for."""
        reading, remaining = self._known.draft, situation.limit
        opening = self._opening(situation)
        if not reading or (backlog <= MAX_DRAFT + 2 and not opening):  # a round can leave that much
            return "model"
        if opening:  # a limit says little about a transcript's length
            usual_length = round(self._known.answer_lengths.rate(_FIRST_LENGTH, 1))
            length = usual_length if situation.expected is None else situation.expected
            # An answer that has outlived its forecast may well last as long again.
            remaining = min(remaining, max(length - self._decoded, self._decoded))
        usual, plain = self._acceptance(), self._check(0)
        fastest = min(
            (self._check(n) + (min(n, 1) if self._block() else n) * self._step())
            / sum(usual**k for k in range(n + 1))
            for n in range(MAX_DRAFT // 2)
        )
        saving = min(remaining, _HORIZON) * (min(plain, 1 / self._price()) - fastest)
        gains: dict[Action | None, float] = {None: opening, "model": saving - reading(backlog)}
        if situation.batch > 1 and backlog * reading.stride > _LONGEST_SHARED_READING:
            del gains["model"]
        if backlog > self._recent:
            gains["recent"] = _RECENT_WORTH * saving - reading(self._recent)
        return max(gains, key=gains.__getitem__)

    def _opening(self, situation: Situation) -> float:
        return self._known.draft.opening if self._known.draft and situation.is_cold else 0.0

    def _start_probe(self, backlog: int, situation: Situation) -> bool:
        known = self._known
        reading = known.draft(min(backlog, self._recent)) if known.draft else 0.0
        budget = min(known.probe_seconds, _PROBE_ANSWER_SHARE * self._answer_seconds)
        checking = self._check(1) - self._check(0)
        self._probing = budget >= self._opening(situation) + reading + checking
        if self._probing:
            known.probe_seconds = 0.0
        return self._probing

    def _survival(self, draft: Sequence[Guess]) -> list[float]:
        """The chance that the first 0, 1, 2, ... guesses are all accepted."""
        chances = [1.0]
        for guess in draft:
            chances.append(chances[-1] * self._known.chances.of(guess))
        return chances

    def _acceptance(self) -> float:
        """Of a model guess that is yet to be made, in this stretch of text."""
        usual = self._known.model_hits.rate(_FIRST_ACCEPTANCE, PRIOR_WEIGHT)
        return self._recent_hits.rate(usual, _RECENT_PRIOR_WEIGHT)

    def _price(self) -> float:
        """Tokens that a second is worth."""
        return max(1 / self._check(0), self._tokens / self._seconds if self._seconds else 0)

    def _check(self, guesses: int) -> float:
        """This sequence's share of a pass, if the others draft as far."""
        plain, wide = (self._known.check(n, self._batch) for n in (1, guesses + 1))
        margin = _BATCH_MARGIN * (1 - 1 / self._batch)
        return (wide + margin * (wide - plain)) / self._batch

    def _block(self) -> int | None:
        return self._known.draft.block if self._known.draft else None

    def _step(self) -> float:
        return self._known.draft(1, self._batch) / self._batch if self._known.draft else 0.0
