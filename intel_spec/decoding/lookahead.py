"""How far to draft, and from which source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from intel_spec.decoding.verification import Guess

MAX_DRAFT = 20
RECENT_TOKENS = 48

# "recent" is the model too, but it forgets all except the last RECENT_TOKENS of the text. That
# bounds the cost of catching up, and can only cost guesses.
Choice = Literal["model", "recent", "lookup"]


@dataclass(frozen=True)
class Situation:
    """What a policy is told before each guess."""

    draft: Sequence[Guess]
    limit: int  # the most guesses that this round has room for
    hint: Guess | None  # what the text itself suggests
    backlog: int | None  # tokens that the draft model must read to guess; None if it cannot
    batch: int = 1  # sequences in the target's pass


class Lookahead(Protocol):
    """One sequence's policy."""

    looks_up: bool  # whether it has any use for hints
    longest_match: int | None  # the most tokens that a hint may be looked up by

    def next_source(self, situation: Situation) -> Choice | None:
        """Asked before each guess. None ends the draft."""

    def revise(self, guess: Guess, hint: Guess | None) -> Guess:
        """What to draft, now that the model has guessed."""

    def worth_checking(self, draft: Sequence[Guess]) -> int:
        """How many of a finished draft's guesses the target should check."""

    def observe(self, draft: Sequence[Guess], accepted: int) -> None: ...


@dataclass
class Constant:
    """Up to `length` guesses from one source, ending after one under the `threshold`."""

    length: int
    threshold: float = 0.0
    looks_up: bool = False
    longest_match: int | None = None

    def next_source(self, situation: Situation) -> Choice | None:
        draft = situation.draft
        if len(draft) >= self.length or (draft and draft[-1].confidence < self.threshold):
            return None
        if self.looks_up:
            return "lookup" if situation.hint else None
        return "model" if situation.backlog else None

    def revise(self, guess: Guess, hint: Guess | None) -> Guess:
        return guess

    def worth_checking(self, draft: Sequence[Guess]) -> int:
        return len(draft)

    def observe(self, draft: Sequence[Guess], accepted: int) -> None:
        """The length is fixed, so there is nothing to learn."""


class Heuristic(Constant):
    """As in transformers: two more after a draft that was all accepted, else one fewer."""

    def observe(self, draft: Sequence[Guess], accepted: int) -> None:
        if draft:
            self.length = self.length + 2 if accepted == len(draft) else max(1, self.length - 1)
