"""A drafting head as plain data: a short model, and how the target's states enter it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from intel_spec.models.description import Description, Linear, Norm, Tap


@dataclass(frozen=True)
class Digest:
    """Makes one state of all that is tapped for a token."""

    projection: Linear
    before: tuple[Norm, ...] = ()  # each of the next part of the input
    after: Norm | None = None


@dataclass(frozen=True)
class Joint:
    """Sets a token's embedding and a state side by side.

    With no projection, the first mixer reads the pair, and the state is the hidden state.
    """

    embedding_norm: Norm | None
    state_norm: Norm | None
    projection: Linear | None
    keeps_normed: bool = False  # whether that hidden state is the one after its norm


@dataclass(frozen=True)
class Follower:
    """Adds to a block's logits a bias that depends on the token before."""

    embedding: Linear
    bias: Linear
    confidence: Linear | None = None  # of the hidden state, and of that embedding if it is wider


@dataclass(frozen=True, kw_only=True)
class Head(Description):
    """It guesses in one of three manners.

    chain: each step takes a state and the next token, and makes the state for the step after.
    assistant: likewise, but it attends to the target's own keys, from one position.
    block: one pass over the newest token and some masks makes all the guesses.
    """

    kind: str  # as people call it
    manner: Literal["chain", "assistant", "block"]
    taps: tuple[Tap, ...]
    state_width: int  # of all the taps together
    digest: Digest | None = None
    joint: Joint | None = None
    copies_embeddings: bool = False  # whether any that its file holds are the target's own
    feeds_normed: bool = True  # whether the next step's state is taken after the final norm
    feedback: Linear | None = None  # through which that state passes
    masks: tuple[int, ...] = ()  # the tokens of a block, after its first
    block_guesses: int = 1  # made by that many of its last tokens
    follower: Follower | None = None

    @property
    def carried_width(self) -> int:
        """Gives the width of the state that a step takes."""
        return self.feedback.rows if self.feedback else self.width

    @property
    def has_reduced_vocabulary(self) -> bool:
        return self.head.rows < self.vocabulary

    @property
    def embeddings(self) -> list[Linear]:
        return super().embeddings + ([self.follower.embedding] if self.follower else [])

    def with_own(self, holds: Callable[[str], bool]) -> Self:
        """Stops borrowing the embeddings and the output head, if its file holds those modules."""
        embedding, head = (
            replace(each, is_borrowed=False, tied_to=None) if holds(each.name) else each
            for each in (self.embedding, self.head)
        )
        return replace(self, embedding=embedding, head=head)
