"""The selective state space of Mamba-2."""

from dataclasses import dataclass

from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.ops import Ops, V
from intel_spec.models.layers.states import Recurrent, State, matrix_state
from intel_spec.models.layers.weights import Linear, Norm, Vector


@dataclass(frozen=True)
class Mamba:
    """Each head keeps a matrix from keys to values, which every token fades and then adds to."""

    gate: Linear  # whose SiLU weighs the results, before their norm
    joined: Linear  # the values, keys and queries, which pass through the convolution and SiLU
    times: Linear  # with the next two vectors, these give each head's step and its fading
    time_biases: Vector
    rates: Vector
    skips: Vector  # of each head's values, past the state
    convolution: Convolution
    norm: Norm
    output: Linear
    key_heads: int  # each serves some neighbouring heads
    key_size: int

    @property
    def heads(self) -> int:
        return self.times.outputs

    @property
    def value_size(self) -> int:
        return self.gate.outputs // self.heads

    @property
    def state(self) -> Recurrent:
        return matrix_state(self.rates.name, self.heads, self.key_size, self.value_size)

    def states(self) -> tuple[State, ...]:
        return self.convolution.state, self.state

    def mix(self, ops: Ops[V], x: V) -> V:
        gates, joined, times = (ops.linear(m, x) for m in (self.gate, self.joined, self.times))
        joined = ops.activate("silu", ops.convolve(self.convolution, joined), None)
        mixed = ops.scan(self, joined, times)
        mixed = ops.add(mixed, ops.weigh(ops.slice(joined, 0, self.gate.outputs), self.skips))
        return ops.norm(self.norm, ops.activate("silu", gates, mixed))
