"""A block, which is a mixer and a feed-forward around the stream of hidden states."""

from dataclasses import dataclass
from typing import Protocol

from intel_spec.models.layers.feed_forward import Experts, FeedForward
from intel_spec.models.layers.layer_inputs import LayerInput
from intel_spec.models.layers.ops import Ops, V, normed
from intel_spec.models.layers.states import State
from intel_spec.models.layers.weights import Linear, Norm, Vector


class Mixer(Protocol):
    """A frozen dataclass that lets a token draw on those before it."""

    @property
    def output(self) -> Linear: ...

    def states(self) -> tuple[State, ...]: ...

    def mix(self, ops: Ops[V], x: V) -> V:
        """Computes all up to the output matrix, which only the picked tokens need."""


@dataclass(frozen=True)
class Residual:
    """Says how a layer's result joins the stream."""

    scale: float = 1.0

    def forward(self, ops: Ops[V], stream: V, change: V) -> V:
        return ops.add(stream, change, self.scale)


@dataclass(frozen=True)
class Block:
    """Adds its mixer's result to the hidden state, and then its feed-forward's."""

    before_mixer: Norm
    mixer: Mixer
    before_feed_forward: Norm | None
    feed_forward: FeedForward | Experts | None
    after_mixer: Norm | None = None
    after_feed_forward: Norm | None = None
    layer_input: LayerInput | None = None
    scale: Vector | None = None  # of the hidden state that it leaves
    residual: Residual = Residual()
    layers: int = 1  # as its checkpoint counts them, which may be each half

    def states(self) -> tuple[State, ...]:
        return self.mixer.states()

    def forward(
        self, ops: Ops[V], x: V, picks: bool, own: V | None = None, given: V | None = None
    ) -> V:
        """With `picks`, the tokens that get no logits end once the mixer has remembered them.

        `own` is the block's own embedding, and `given` takes the place of the mixer's input.
        """
        mixed = self.mixer.mix(ops, ops.norm(self.before_mixer, x) if given is None else given)
        if picks:
            mixed, x, own = ops.pick(mixed), ops.pick(x), None if own is None else ops.pick(own)
        change = ops.linear(self.mixer.output, mixed)
        x = self.residual.forward(ops, x, normed(ops, self.after_mixer, change))
        if self.feed_forward:
            change = self.feed_forward.forward(ops, normed(ops, self.before_feed_forward, x), x)
            x = self.residual.forward(ops, x, normed(ops, self.after_feed_forward, change))
        if self.layer_input and own is not None:
            x = self.residual.forward(ops, x, self.layer_input.forward(ops, x, own))
        return ops.weigh(x, self.scale) if self.scale else x
