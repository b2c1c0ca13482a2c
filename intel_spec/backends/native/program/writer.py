"""Appends the operations of which every part of a model is made."""

from typing import Any

from intel_spec.backends.native.packing import FLOAT_BITS, Packed
from intel_spec.kernels.executor import NONE, Buffer, Kind, Operation
from intel_spec.models.description import Linear, Norm, Vector

_UNUSED = dict.fromkeys(("input", "other", "third", "weights", "bias"), NONE)


class Writer:
    """Each method returns the buffer of its result. All blocks share those, named by use."""

    def __init__(self, packed: Packed, has_byte_inputs: bool) -> None:
        self.operations: list[Operation] = []
        self.buffers: list[Buffer] = []
        self.packed, self._has_byte_inputs = packed, has_byte_inputs
        self._names: dict[tuple[str, int, bool], int] = {}

    def product(self, linear: Linear, source: int, name: str) -> int:
        return self.multiply(
            linear, source, self.beside(source, name, self.weights(linear)["rows"])
        )

    def multiply(self, linear: Linear, source: int, output: int, added: int = NONE) -> int:
        weights = self.weights(linear)
        kind = Kind.FLOAT_PRODUCT if weights["bits"] == FLOAT_BITS else Kind.PRODUCT
        return self.emit(kind, output, input=source, other=added, **weights)

    def weights(self, linear: Linear) -> dict[str, int]:
        bias = self.packed.bias(linear) if linear.has_bias else NONE
        return self.packed.matrix(linear) | {"bias": bias, "has_byte_inputs": self._has_byte_inputs}

    def vector(self, vector: Vector | None) -> int:
        return self.packed.vector(vector.name) if vector else NONE

    def norm(self, norm: Norm | None, source: int, name: str | None = None) -> int:
        """Works in place unless it is given a name."""
        if not norm:
            return source
        kind = Kind.LAYER_NORM if norm.is_centred else Kind.RMS_NORM
        bias = self.packed.vector(f"{norm.name}.bias") if norm.is_centred else NONE
        weights = {"weights": self.packed.vector(norm.name), "bias": bias}
        output = self.beside(source, name) if name else source
        return self.emit(kind, output, input=source, size=norm.size, factor=norm.epsilon, **weights)

    def scale(self, buffer: int, factor: float) -> int:
        return buffer if factor == 1 else self.emit(Kind.SCALE, buffer, input=buffer, factor=factor)

    def copy(self, source: int, name: str) -> int:
        return self.emit(Kind.SCALE, self.beside(source, name), input=source, factor=1)

    def join(self, first: int, second: int, name: str) -> int:
        width = self.buffers[first].width + self.buffers[second].width
        return self.emit(Kind.JOIN, self.beside(first, name, width), input=first, other=second)

    def slice(self, source: int, start: int, width: int, name: str) -> int:
        return self.emit(Kind.SLICE, self.beside(source, name, width), input=source, size=start)

    def pick(self, source: int, name: str) -> int:
        if self.buffers[source].is_picked:
            return source
        output = self.buffer(name, self.buffers[source].width, True)
        return self.emit(Kind.PICK, output, input=source)

    def beside(self, source: int, name: str, width: int | None = None) -> int:
        """Gives a buffer with the same rows."""
        return self.buffer(
            name, width or self.buffers[source].width, self.buffers[source].is_picked
        )

    def buffer(self, name: str, width: int, is_picked: bool = False) -> int:
        if (key := (name, width, bool(is_picked))) not in self._names:
            self._names[key] = len(self.buffers)
            self.buffers.append(Buffer(width, is_picked))
        return self._names[key]

    def emit(self, kind: Kind, output: int, **fields: Any) -> int:
        self.operations.append(Operation(kind, output, **_UNUSED | fields))
        return output
