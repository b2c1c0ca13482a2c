"""How far to draft."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from intel_spec.decoding.verification import Guess

MAX_DRAFT = 20


class Lookahead(Protocol):
    """One sequence's policy."""

    def wants_more(self, draft: Sequence[Guess]) -> bool:
        """Asked before each guess. A guess once made is kept, or rejection sampling is biased."""

    def observe(self, draft: Sequence[Guess], accepted: int) -> None: ...


@dataclass
class Constant:
    """Up to `length` guesses, ending after one whose confidence is under `threshold`."""

    length: int
    threshold: float = 0.0

    def wants_more(self, draft: Sequence[Guess]) -> bool:
        return len(draft) < self.length and (not draft or draft[-1].confidence >= self.threshold)

    def observe(self, draft: Sequence[Guess], accepted: int) -> None:
        """The length is fixed, so there is nothing to learn."""


class Heuristic(Constant):
    """As in transformers: two more after a draft that was all accepted, else one fewer."""

    def observe(self, draft: Sequence[Guess], accepted: int) -> None:
        if draft:
            self.length = self.length + 2 if accepted == len(draft) else max(1, self.length - 1)


def dynamic(threshold: float = 0.4) -> Lookahead:
    """Dynamic speculation (Intel Labs and Hugging Face, 2024), as transformers sets it."""
    return Constant(MAX_DRAFT, threshold)
