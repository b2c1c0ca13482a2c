"""Dense feed-forwards, and mixtures of them."""

from dataclasses import dataclass, replace
from typing import Literal

from intel_spec.models.layers.ops import Ops, V, normed
from intel_spec.models.layers.weights import Linear, Norm, Vector


@dataclass(frozen=True)
class Limited:
    """Computes (up + 1) * gate * sigmoid(slope * gate), with both first held to the limit."""

    slope: float
    limit: float


Activation = Literal["silu", "gelu", "squared relu"] | Limited  # GELU is in its tanh form


@dataclass(frozen=True)
class FeedForward:
    """Computes down(activation(gate) * up), or with no gate down(activation(up))."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation

    def forward(self, ops: Ops[V], x: V, stream: V | None = None) -> V:
        gates = ops.linear(self.gate or self.up, x)
        ups = ops.linear(self.up, x) if self.gate else None
        return ops.linear(self.down, ops.activate(self.activation, gates, ups))


@dataclass(frozen=True)
class Experts:
    """Sums the few feed-forwards that the router scores best, by their shares."""

    router: Linear
    chosen: int
    each: FeedForward  # of stacks
    normalizes: bool = True  # whether the chosen shares are made to sum to 1
    has_sigmoid: bool = False  # whether a share is its score's sigmoid, and not of the softmax
    preferences: Vector | None = None  # which are added to such shares, for the choice alone
    share_scale: float = 1.0
    shared: FeedForward | None = None  # which every token adds
    shared_gate: Linear | None = None  # whose sigmoid weighs that
    # The rest are Gemma 4's. The first two take the place of the block's norm.
    before_router: Norm | None = None
    before: Norm | None = None
    after: Norm | None = None
    after_shared: Norm | None = None
    router_scale: float = 1.0
    scales: Vector | None = None  # of each expert's share

    @property
    def alternating(self) -> Linear | None:
        """Gives the stack whose rows are gates and ups in turns, as gpt-oss has in graphs too."""
        if not isinstance(self.each.activation, Limited):
            return None
        up = self.each.up
        return replace(up, name=up.name.replace("up_proj", "gate_up_proj"), rows=2 * up.rows)

    def forward(self, ops: Ops[V], x: V, stream: V) -> V:
        """`x` has passed through the block's norm, and `stream` has not."""
        asked = ops.norm(self.before_router, stream) if self.before_router else x
        given = ops.norm(self.before, stream) if self.before else x
        total = ops.scale(ops.experts(self, asked, given), self.share_scale)
        total = normed(ops, self.after, total)
        if not self.shared:
            return total
        shared = self.shared.forward(ops, x)
        if self.shared_gate:
            shared = ops.gate(shared, ops.linear(self.shared_gate, x))
        return ops.add(total, normed(ops, self.after_shared, shared))
