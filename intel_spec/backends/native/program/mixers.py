"""Writes each kind of mixer, up to its output matrix."""

from intel_spec.backends.native.layout import Layout
from intel_spec.backends.native.program.writer import Writer
from intel_spec.kernels.executor import NONE, SIGHTS, Kind
from intel_spec.models.description import (
    Attention,
    Convolution,
    DeltaNet,
    Mixer,
    Rope,
    ShortConvolution,
)


class Mixers:
    def __init__(self, writer: Writer, layout: Layout, is_long: bool = False) -> None:
        self._write, self._layout, self._is_long = writer, layout, is_long
        self._angles: dict[Rope, int] = {}
        self.latest: dict[str, int] = {}  # the buffers of the last keys and values that were made

    def mix(self, number: int, mixer: Mixer, source: int) -> int:
        if isinstance(mixer, Attention):
            return self._attention(number, mixer, source)
        if isinstance(mixer, DeltaNet):
            return self._delta_net(mixer, source)
        return self._short_convolution(mixer, source)

    def remember(self, number: int, keys: int, values: int) -> None:
        self._write.emit(Kind.REMEMBER, keys, input=values, cache=self._layout.caches[number])

    def keys_and_values(self, number: int, mixer: Attention, source: int) -> tuple[int, int]:
        write = self._write
        keys, is_joined = write.product(mixer.key, source, "keys"), mixer.value == mixer.key
        values = (
            write.copy(keys, "values")
            if is_joined
            else write.product(mixer.value, source, "values")
        )
        write.norm(mixer.value_norm, values)
        self._turn(number, mixer, write.norm(mixer.key_norm, keys))
        self.latest = {"keys": keys, "values": values}
        return keys, values

    def _turn(self, number: int, mixer: Attention, heads: int) -> None:
        if mixer.rope:
            angles = self._angles_of(number, mixer.rope)
            self._write.emit(Kind.ROTATE, heads, input=angles, size=mixer.head_size)

    def _attention(self, number: int, mixer: Attention, source: int) -> int:
        write, keys, values = self._write, NONE, NONE
        queries = write.product(mixer.query, source, "queries")
        gates = mixer.gate and write.product(mixer.gate, source, "gates")
        if mixer.source is None and mixer.sight != "cache":
            keys, values = self.keys_and_values(number, mixer, source)
        self._turn(number, mixer, write.norm(mixer.query_norm, queries))
        inputs = {
            "input": queries,
            "other": keys,
            "third": values,
            "bias": write.vector(mixer.sinks),
        }
        shape = {"window": mixer.window, "factor": mixer.scale, "cap": mixer.cap}
        shape["sight"] = SIGHTS.index(mixer.sight)
        mixed = write.beside(queries, "mixed")
        write.emit(Kind.ATTEND, mixed, cache=self._layout.caches[number], **inputs, **shape)
        return write.emit(Kind.SIGMOID_GATE, mixed, input=gates) if gates else mixed

    def _short_convolution(self, mixer: ShortConvolution, source: int) -> int:
        write = self._write
        before = write.product(mixer.before, source, "gates")
        after = write.product(mixer.after, source, "later gates")
        values = write.product(mixer.value, source, "values")
        write.emit(Kind.MULTIPLY, values, input=before)
        return write.emit(Kind.MULTIPLY, self._convolve(mixer.convolution, values), input=after)

    def _delta_net(self, mixer: DeltaNet, source: int) -> int:
        write = self._write
        joined = write.product(mixer.joined, source, "values")
        gates = write.product(mixer.gate, source, "gates")
        times = write.product(mixer.times, source, "times")
        strengths = write.product(mixer.strengths, source, "strengths")
        joined = self._convolve(mixer.convolution, joined)
        write.emit(Kind.SIGMOID_GATE, joined, input=joined)
        inputs = {"input": joined, "other": times, "third": strengths}
        weights = {"weights": write.vector(mixer.rates), "bias": write.vector(mixer.time_biases)}
        shape = {"count": mixer.key_heads, "size": mixer.key_size, "factor": mixer.epsilon}
        mixed = write.beside(gates, "mixed")
        write.emit(Kind.RECUR, mixed, **inputs, **weights, **shape, **self._layout.offsets[mixer])
        return write.emit(Kind.GATE, write.norm(mixer.norm, mixed), input=gates)

    def _convolve(self, layer: Convolution, source: int) -> int:
        write = self._write
        weights = {"weights": write.vector(layer.weights), "bias": write.vector(layer.bias)}
        output, offsets = write.beside(source, "convolved"), self._layout.offsets[layer]
        return write.emit(
            Kind.CONVOLVE, output, input=source, size=layer.taps, **weights, **offsets
        )

    def _angles_of(self, number: int, rope: Rope) -> int:
        if rope not in self._angles:
            write, place = self._write, self._write.packed.vector
            output = write.buffer(f"angles {number}", 4 * len(rope.frequencies))
            name = "long_rope" if self._is_long and rope.long_frequencies else "rope"
            weights, axes = (
                place(f"{name}.{number}"),
                place(f"axes.{number}") if rope.axes else NONE,
            )
            self._angles[rope] = write.emit(
                Kind.ANGLES, output, weights=weights, bias=axes, factor=rope.factor
            )
        return self._angles[rope]
