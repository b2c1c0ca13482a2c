"""Convolutions over the last few tokens, and LFM2's mixer, which is little more than one."""

from dataclasses import dataclass

from intel_spec.models.layers.ops import Ops, V
from intel_spec.models.layers.states import Recurrent, State
from intel_spec.models.layers.weights import Linear, Vector


@dataclass(frozen=True)
class Convolution:
    """Gives each channel a weighted sum of its last few inputs."""

    weights: Vector  # [channel, 1, tap]
    bias: Vector | None = None
    dilation: int = 1  # the distance between the inputs that have weights

    @property
    def channels(self) -> int:
        return self.weights.shape[0]

    @property
    def taps(self) -> int:
        """Counts those without weights too."""
        return (self.weights.shape[-1] - 1) * self.dilation + 1

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.weights.name, (self.taps - 1) * self.channels, self.channels)


@dataclass(frozen=True)
class ShortConvolution:
    """Computes output(after * convolution(before * value))."""

    before: Linear
    after: Linear
    value: Linear
    convolution: Convolution
    output: Linear

    def states(self) -> tuple[State, ...]:
        return (self.convolution.state,)

    def mix(self, ops: Ops[V], x: V) -> V:
        before, after, value = (ops.linear(m, x) for m in (self.before, self.after, self.value))
        return ops.multiply(ops.convolve(self.convolution, ops.multiply(value, before)), after)
