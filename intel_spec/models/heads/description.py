"""A drafting head as plain data: a short model, and how the target's states enter it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self, assert_never

from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.description import Description, Tap
from intel_spec.models.layers.ops import Ops, V, normed, repeated
from intel_spec.models.layers.weights import Linear, Norm


@dataclass(frozen=True)
class Digest:
    """Makes one state of all that is tapped for a token."""

    projection: Linear
    before: tuple[Norm, ...] = ()  # each of the next part of the input
    after: Norm | None = None

    def forward(self, ops: Ops[V], states: V) -> V:
        parts = [
            ops.norm(norm, ops.slice(states, number * norm.size, norm.size))
            for number, norm in enumerate(self.before)
        ]
        joined = functools.reduce(ops.join, parts or [states])
        return normed(ops, self.after, ops.linear(self.projection, joined))


@dataclass(frozen=True)
class Joint:
    """Sets a token's embedding and a state side by side.

    With no projection, the first mixer reads the pair, and the state is the hidden state.
    """

    embedding_norm: Norm | None
    state_norm: Norm | None
    projection: Linear | None
    keeps_normed: bool = False  # whether that hidden state is the one after its norm

    def forward(self, ops: Ops[V], embeddings: V, states: V) -> tuple[V, V | None]:
        """Gives the hidden state, and the first mixer's input if that is not made from it."""
        state = normed(ops, self.state_norm, states)
        streams = self.state_norm.groups if self.state_norm else 1  # each gets the embedding
        embeddings = repeated(ops, normed(ops, self.embedding_norm, embeddings), streams)
        pair = ops.join(embeddings, state, streams)
        if self.projection:
            return (ops.linear_by_head if streams > 1 else ops.linear)(self.projection, pair), None
        return state if self.keeps_normed else states, pair


@dataclass(frozen=True)
class Follower:
    """Adds to a block's logits a bias that depends on the token before."""

    embedding: Linear
    bias: Linear
    confidence: Linear | None = None  # of the hidden state
    reads_embedding: bool = False  # whether the confidence is of that embedding too

    def forward(self, ops: Ops[V], states: V) -> list[V]:
        """Gives the bias, and the logit of the guess's chance if it has one."""
        before = ops.embed(self.embedding)
        bias = ops.linear(self.bias, before)
        if not self.confidence:
            return [bias]
        features = ops.join(states, before) if self.reads_embedding else states
        return [bias, ops.linear(self.confidence, features)]


@dataclass(frozen=True, kw_only=True)
class DraftHead(Description):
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

    def read(self, ops: Ops[V], tapped: V) -> list[V]:
        """Takes the target's states into the cache. A chain also takes its first step."""
        states = self.digest.forward(ops, tapped) if self.digest else tapped
        match self.manner:
            case "chain":
                return self.step(ops, states)
            case "block":
                for layer in self.attentions.values():
                    ops.remember(layer, *layer.keys_and_values(ops, states))
            case "assistant":
                for layer, start in self.tapped_keys():
                    width = layer.key.outputs
                    keys, values = (ops.slice(states, at, width) for at in (start, start + width))
                    ops.remember(layer, keys, values)
            case _:
                assert_never(self.manner)
        return []

    def step(self, ops: Ops[V], states: V | None) -> list[V]:
        """Gives the logits, and the states to carry on. A block takes no states."""
        final, carried = self.advance(ops, states)
        return [self.logits(ops, final), carried]

    def advance(self, ops: Ops[V], states: V | None) -> tuple[V, V]:
        """Does a step up to the output matrix."""
        x, given = self.embedded(ops), None
        if self.joint and states is not None:
            x, given = self.joint.forward(ops, x, states)
        for block in self.blocks:
            x, given = block.forward(ops, x, block is self.blocks[-1], given=given), None
        final = self.final(ops, x)
        carried = final if self.feeds_normed else x
        return final, ops.linear(self.feedback, carried) if self.feedback else carried

    def tapped_keys(self) -> Iterator[tuple[Attention, int]]:
        """Says where each of an assistant's layers finds its keys among the taps. Values follow."""
        start = self.carried_width
        for layer in self.attentions.values():
            if layer.source is None:
                yield layer, start
                start += 2 * layer.key.outputs

    @property
    def carried_width(self) -> int:
        """Gives the width of the state that a step takes."""
        return self.feedback.rows if self.feedback else self.final_norm.width

    @property
    def has_reduced_vocabulary(self) -> bool:
        return self.output.rows < self.vocabulary

    @property
    def embeddings(self) -> list[Linear]:
        return super().embeddings + ([self.follower.embedding] if self.follower else [])

    def with_own(self, holds: Callable[[str], bool]) -> Self:
        """Stops borrowing the embeddings and the output head, if its file holds those modules."""
        embedding, output = (
            replace(each, is_borrowed=False, tied_to=None) if holds(each.name) else each
            for each in (self.embedding, self.output)
        )
        return replace(self, embedding=embedding, output=output)
