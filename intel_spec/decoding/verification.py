"""How a draft model guesses a token, and how the target decides one.

A guess is accepted when the target decides the same token. Positions count a sequence's own
tokens, without padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np

from intel_spec.decoding.runner import Ids, Logits, largest
from intel_spec.decoding.sampling import Distribution, Filters, Noise

Origin = Literal["model", "lookup", "successor", "memory", "grammar", "both"]
FREE_ORIGINS = ("lookup", "successor", "memory", "grammar")  # which cost no step of a draft model
ROOT = -1  # as a parent: the newest committed token
_GUESS, _ACCEPT, _RECOVER, _DENOISE = range(4)  # the uses of noise


@dataclass(frozen=True)
class Guess:
    """A guess is one drafted token, with its source and its confidence."""

    token: int  # in the target's vocabulary
    confidence: float
    draft_probs: Distribution | None = None  # what it was drawn from; None if it was not drawn
    origin: Origin = "model"
    rivals: tuple["Guess", ...] = ()  # other choices for the same position
    parent: int | None = None  # its place in a draft that is a tree; None for the guess before
    share: float | None = None  # of a rival in a tree: its part of what the favourite leaves

    def seconded(self, other: "Guess") -> "Guess":
        """When the other source has made the same guess."""
        doubt = (1 - self.confidence) * (1 - other.confidence)
        are_free = self.origin in FREE_ORIGINS and other.origin in FREE_ORIGINS
        return replace(self, confidence=1 - doubt, origin=self.origin if are_free else "both")


def parent_of(draft: Sequence[Guess], index: int) -> int:
    parent = draft[index].parent
    return index - 1 if parent is None else parent


def path_to(draft: Sequence[Guess], index: int) -> list[int]:
    return [] if index == ROOT else [*path_to(draft, parent_of(draft, index)), index]


class Rule(Protocol):
    """A rule turns logits into the draft's guesses and the target's tokens."""

    # Whether a guess, once drawn, must be checked. To drop it for its value would bias the sample.
    binds_guesses: bool

    def guess(self, logits: Logits, token_ids: Ids, start: int, position: int) -> Guess | None:
        """A guess from row 0, in a draft that began at `start`.

        `token_ids` names the leading columns. Any others are padding that the target lacks.
        """

    def rivals(
        self, guess: Guess, logits: Logits, token_ids: Ids, position: int, count: int
    ) -> tuple[Guess, ...]:
        """The runners-up to its own guess."""

    def decide(self, logits: Logits, row: int, position: int, guess: Guess | None) -> int: ...

    def pick(self, logits: Logits, row: int, position: int, step: int) -> Guess:
        """What a step of denoising would put at a position, and how likely that is."""

    def by_rejection(self) -> "Rule":
        """The rule with the same distribution that accepts a guess by min(1, target/draft)."""


class Greedy:
    """This rule takes the best token."""

    binds_guesses = False

    def guess(self, logits: Logits, token_ids: Ids, start: int, position: int) -> Guess | None:
        column = logits.best(0)
        if column >= len(token_ids):
            return None
        return Guess(int(token_ids[column]), logits.confidence(0))

    def rivals(
        self, guess: Guess, logits: Logits, token_ids: Ids, position: int, count: int
    ) -> tuple[Guess, ...]:
        others = logits.top(0, count + 1)[1:]
        return tuple(Guess(int(token_ids[n]), prob) for n, prob in others if n < len(token_ids))

    def decide(self, logits: Logits, row: int, position: int, guess: Guess | None) -> int:
        return logits.best(row)

    def pick(self, logits: Logits, row: int, position: int, step: int) -> Guess:
        return Guess(*logits.top(row, 1)[0])

    def by_rejection(self) -> Rule:
        return self


@dataclass
class _Sampling:
    filters: Filters
    noise: Noise
    is_filtered: bool = False  # whether the target's scores have been through filters already

    def _target_probs(self, logits: Logits, row: int) -> Distribution:
        return (Filters() if self.is_filtered else self.filters).apply(logits.row(row))

    def rivals(
        self, guess: Guess, logits: Logits, token_ids: Ids, position: int, count: int
    ) -> tuple[Guess, ...]:
        """A rival's chance follows its place in the race, not its probability."""
        probs = guess.draft_probs
        assert probs
        race = probs.race(self.noise.at(position))
        winner, *places = largest(race, count + 1)
        race[winner] = 0
        scale = (1 - guess.confidence) / (race.sum() or 1)
        return tuple(Guess(int(probs.ids[n]), float(scale * race[n])) for n in places)

    def pick(self, logits: Logits, row: int, position: int, step: int) -> Guess:
        probs = self._target_probs(logits, row)
        token = probs.draw(self.noise.at(_DENOISE, position, step))
        return Guess(token, probs.prob_of(token), probs)

    def by_rejection(self) -> Rule:
        return Rejection(self.filters, self.noise, self.is_filtered)

    def _draw_guess(self, logits: Logits, token_ids: Ids, noise: Noise) -> Guess | None:
        values = logits.row(0)[: len(token_ids)]
        if not np.isfinite(values.max()):
            return None
        draft_probs = self.filters.for_drafts.apply(values, token_ids)
        token = draft_probs.draw(noise)
        return Guess(token, draft_probs.prob_of(token), draft_probs)


class SharedNoise(_Sampling):
    """This rule samples both models with one noise, so a seed fixes the text with any draft."""

    binds_guesses = False

    def guess(self, logits: Logits, token_ids: Ids, start: int, position: int) -> Guess | None:
        return self._draw_guess(logits, token_ids, self.noise.at(position))

    def decide(self, logits: Logits, row: int, position: int, guess: Guess | None) -> int:
        return self._target_probs(logits, row).draw(self.noise.at(position))


class Rejection(_Sampling):
    """Rejection sampling (Leviathan et al., 2023). It keeps the distribution, not the tokens."""

    binds_guesses = True

    def guess(self, logits: Logits, token_ids: Ids, start: int, position: int) -> Guess | None:
        # Fresh noise for each round: a discarded guess has already swayed the lookahead.
        return self._draw_guess(logits, token_ids, self.noise.at(_GUESS, start, position))

    def decide(self, logits: Logits, row: int, position: int, guess: Guess | None) -> int:
        target_probs = self._target_probs(logits, row)
        noise = self.noise.at(_RECOVER, position)
        if guess is None:
            return target_probs.draw(noise)
        draft_probs = guess.draft_probs or Distribution(np.array([guess.token]), np.ones(1))
        chance = target_probs.prob_of(guess.token) / draft_probs.prob_of(guess.token)
        if self.noise.at(_ACCEPT, position).uniform() < chance:
            return guess.token
        residual = np.maximum(target_probs.probs - draft_probs.probs_of(target_probs.ids), 0)
        return Distribution(target_probs.ids, residual).draw(noise)
