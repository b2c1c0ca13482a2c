"""The gated delta net of Qwen3.5."""

from dataclasses import dataclass

from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.ops import Ops, V
from intel_spec.models.layers.states import Recurrent, State, matrix_state
from intel_spec.models.layers.weights import Linear, Norm, Vector


@dataclass(frozen=True)
class DeltaNet:
    """Each head keeps a matrix from keys to values, which every token fades and then corrects."""

    joined: Linear  # the queries, keys and values, which pass through the convolution and SiLU
    gate: Linear  # whose SiLU weighs the normalized results
    times: Linear  # with the next two vectors, these give each head's fading
    strengths: Linear  # of each head's correction
    time_biases: Vector
    rates: Vector
    convolution: Convolution
    norm: Norm
    output: Linear
    key_heads: int  # each serves some neighbouring heads
    key_size: int
    epsilon: float = 1e-6  # in the lengths of queries and keys
    has_sigmoid_gate: bool = False  # in place of the SiLU

    @property
    def heads(self) -> int:
        return self.times.outputs

    @property
    def value_size(self) -> int:
        return self.norm.size

    @property
    def state(self) -> Recurrent:
        return matrix_state(self.rates.name, self.heads, self.key_size, self.value_size)

    def states(self) -> tuple[State, ...]:
        return self.convolution.state, self.state

    def mix(self, ops: Ops[V], x: V) -> V:
        matrices = self.joined, self.gate, self.times, self.strengths
        joined, gates, times, strengths = (ops.linear(each, x) for each in matrices)
        joined = ops.activate("silu", ops.convolve(self.convolution, joined), None)
        mixed = ops.norm(self.norm, ops.delta_rule(self, joined, times, strengths))
        return (
            ops.gate(mixed, gates) if self.has_sigmoid_gate else ops.activate("silu", gates, mixed)
        )
