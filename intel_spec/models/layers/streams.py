"""Qwen4's hyper-connections, with which the hidden state is several streams side by side."""

import functools
from dataclasses import dataclass

from intel_spec.models.layers.block import Block
from intel_spec.models.layers.ngrams import Ngrams
from intel_spec.models.layers.ops import Ops, V, repeated
from intel_spec.models.layers.states import State
from intel_spec.models.layers.weights import Linear


@dataclass(frozen=True)
class StreamGates:
    """Says how much a layer reads of each stream's elements, and how much it adds to each."""

    down: Linear
    up: Linear
    shares: Linear | None  # with a row for each stream; the last norm adds nothing
    count: int

    def read(self, ops: Ops[V], normed: V) -> V:
        inner = ops.activate("silu", ops.scale(ops.linear(self.down, normed), 1 / self.count), None)
        return self.mean(ops, ops.gate(normed, ops.linear(self.up, inner)))

    def mean(self, ops: Ops[V], streams: V) -> V:
        width = self.down.inputs // self.count
        each = (ops.slice(streams, n * width, width) for n in range(self.count))
        return ops.scale(functools.reduce(ops.add, each), 1 / self.count)

    def scores(self, ops: Ops[V], normed: V) -> V:
        assert self.shares
        return ops.scale(ops.linear(self.shares, normed), 1 / self.count)

    def write(self, ops: Ops[V], streams: V, change: V, scores: V) -> V:
        return ops.add(streams, ops.gate(repeated(ops, change, self.count), scores), 2)


@dataclass(frozen=True, kw_only=True)
class StreamedBlock(Block):
    """Its norms have a group for each stream, and gates take the place of its residual."""

    mixer_gates: StreamGates
    feed_forward_gates: StreamGates
    ngrams: Ngrams | None = None

    def states(self) -> tuple[State, ...]:
        return *super().states(), *([self.ngrams.convolution.state] if self.ngrams else [])

    def forward(
        self, ops: Ops[V], x: V, picks: bool, own: V | None = None, given: V | None = None
    ) -> V:
        assert self.feed_forward
        assert self.before_feed_forward
        x = ops.add(x, self.ngrams.forward(ops, x)) if self.ngrams else x
        gates, normed = self.mixer_gates, ops.norm(self.before_mixer, x)
        scores = gates.scores(ops, normed)
        mixed = self.mixer.mix(ops, gates.read(ops, normed))
        if picks:
            mixed, x, scores = ops.pick(mixed), ops.pick(x), ops.pick(scores)
        x = gates.write(ops, x, ops.linear(self.mixer.output, mixed), scores)
        gates, normed = self.feed_forward_gates, ops.norm(self.before_feed_forward, x)
        scores = gates.scores(ops, normed)
        return gates.write(
            ops, x, self.feed_forward.forward(ops, gates.read(ops, normed), x), scores
        )
