"""The small embedding that Gemma 4 gives each block."""

from dataclasses import dataclass

from intel_spec.models.layers.feed_forward import Activation
from intel_spec.models.layers.ops import Ops, V
from intel_spec.models.layers.weights import Linear, Norm


@dataclass(frozen=True)
class LayerInputs:
    """Gives each block a small embedding: the mean of a looked-up one and a projected one."""

    embedding: Linear
    projection: Linear
    norm: Norm  # of each block's part of the projection

    def forward(self, ops: Ops[V], x: V) -> V:
        """Gives those of all blocks, side by side."""
        projected = ops.scale(ops.linear(self.projection, x), self.projection.inputs**-0.5)
        projected = ops.norm(self.norm, projected)
        both = ops.add(projected, ops.embed(self.embedding), self.norm.size**0.5)
        return ops.scale(both, 0.5**0.5)

    def of_block(self, ops: Ops[V], inputs: V, number: int) -> V:
        return ops.slice(inputs, number * self.norm.size, self.norm.size)


@dataclass(frozen=True)
class LayerInput:
    """Computes norm(output(activation(gate) * the block's own embedding))."""

    gate: Linear
    output: Linear
    norm: Norm
    activation: Activation

    def forward(self, ops: Ops[V], x: V, own: V) -> V:
        inner = ops.activate(self.activation, ops.linear(self.gate, x), own)
        return ops.norm(self.norm, ops.linear(self.output, inner))
