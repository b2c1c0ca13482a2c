"""How far to draft, and from which source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from intel_spec.decoding.verification import Guess

MAX_DRAFT = 20
RECENT_TOKENS = 48

# "recent" is the model too, but it forgets all except the last RECENT_TOKENS of the text. That
# bounds the cost of catching up, and can only cost guesses.
Action = Literal["model", "recent", "lookup"]
Hints = Callable[[list[Guess]], Guess | None]  # what the text suggests after some guesses


@dataclass(frozen=True)
class Situation:
    """What a policy is told before each guess."""

    draft: Sequence[Guess]
    limit: int  # the most guesses that this round has room for
    hint: Guess | None  # what the text itself suggests
    backlog: int | None  # tokens that the draft model must read to guess; None if it cannot
    batch: int = 1  # sequences in the target's pass, or about to join it
    is_cold: bool = False  # whether the draft model has yet to run its encoder
    expected: int | None = None  # tokens in the whole answer, if its input tells


class Lookahead(Protocol):
    """A lookahead is one sequence's policy of how far to draft, and from which source."""

    looks_up: bool  # whether it has any use for hints
    remembers: bool  # whether those may come from earlier answers
    longest_match: int | None  # the most tokens that a hint may be looked up by
    rivals: int  # the other choices that it wants with each guess

    def next_action(self, situation: Situation) -> Action | None:
        """Asked before each guess. None ends the draft."""

    def foresee(self, draft: Sequence[Guess], limit: int, hints: Hints) -> list[int]:
        """Tokens for the model to read in its next step. Each that it confirms saves a step."""

    def revise(self, guess: Guess, hint: Guess | None) -> Guess:
        """What to draft, now that the model has guessed."""

    def finish(self, draft: Sequence[Guess], limit: int, hints: Hints) -> list[Guess]:
        """What the target should check: some of a finished chain, or a tree `limit` deep."""

    def observe(self, draft: Sequence[Guess], accepted: int) -> None:
        """`accepted` is one more than the index of the last guess that was right."""


@dataclass
class Constant:
    """This drafts up to `length` guesses from one source, and ends after one under `threshold`."""

    length: int
    threshold: float = 0.0
    looks_up: bool = False
    longest_match: int | None = None
    rivals: int = 0
    remembers: bool = False

    def next_action(self, situation: Situation) -> Action | None:
        draft = situation.draft
        if len(draft) >= self.length or (draft and draft[-1].confidence < self.threshold):
            return None
        if self.looks_up:
            return "lookup" if situation.hint else None
        return "model" if situation.backlog else None

    def foresee(self, draft: Sequence[Guess], limit: int, hints: Hints) -> list[int]:
        return []

    def revise(self, guess: Guess, hint: Guess | None) -> Guess:
        return guess

    def finish(self, draft: Sequence[Guess], limit: int, hints: Hints) -> list[Guess]:
        return list(draft)

    def observe(self, draft: Sequence[Guess], accepted: int) -> None:
        """The length is fixed, so there is nothing to learn."""


class Heuristic(Constant):
    """This drafts two more after a draft that was all accepted, else one fewer, as transformers."""

    def observe(self, draft: Sequence[Guess], accepted: int) -> None:
        if draft:
            self.length = self.length + 2 if accepted == len(draft) else max(1, self.length - 1)
