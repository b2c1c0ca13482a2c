"""What the loop needs of a source of guesses."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.leases import Lease
from intel_spec.decoding.lookahead import Lookahead
from intel_spec.decoding.runner import Logits
from intel_spec.decoding.scopes import Scope
from intel_spec.decoding.verification import Guess, Rule

Draft = list[Guess]


class Guide(Protocol):
    """A guide says what a grammar makes of some guesses. It only steers the draft."""

    def allowed_after(self, guesses: list[int]) -> NDArray[np.bool_] | None:
        """Which of the target's tokens may follow, if not all."""

    def forced_after(self, guesses: list[int]) -> int | None:
        """The next token, if the text that follows is certain."""


@dataclass(frozen=True)
class DraftRequest:
    """This asks for one sequence's guesses in one round, of which `limit` may follow each other."""

    sequence: Hashable
    tokens: Sequence[int]  # all that are committed; between requests they only grow
    limit: int
    rule: Rule
    lookahead: Lookahead
    prediction: Sequence[int] = ()  # what the caller expects the answer to resemble
    batch: int = 1  # sequences in the target's pass, or about to join it
    scope: Scope | None = None
    lease: Lease | None = None  # the target's slot
    guide: Guide | None = None
    foreseen: Sequence[int] = ()  # what may follow the draft, for a model to read in the same step


class Drafter(Protocol):
    """A drafter proposes the guesses that the target checks."""

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        """One draft for each request. An empty draft is plain decoding."""

    def learn(self, request: DraftRequest, draft: Draft, logits: Logits) -> None:
        """Sees the target's logits after the text, and after each guess of a draft."""

    def release(self, sequence: Hashable) -> None:
        """Forgets a sequence, whether or not it ever asked for a draft."""
