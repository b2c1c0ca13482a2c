"""Lays a model's weights out as the executor reads them, in one blob with an index."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar, cast

import numpy as np

from intel_spec.engines.executor.packed.coarse import coarse_copy
from intel_spec.kernels.arithmetic import Bytes, Matrix
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.executor import BORROWED, load_executor
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers.index import EMBEDDING_SCALE, ROPE, TensorIndex
from intel_spec.models.readers.tensors import Floats, Quantized, Tensor
from intel_spec.models.storage.bundle import Json

D = TypeVar("D", bound=Description)

LAYOUT_VERSION = 4  # raise it when the blob, its index or csrc/arithmetic/layout.hpp changes
ALIGNMENT = 64
_COARSE_HEAD = "coarse head"
_AHEAD = 8  # matrices that are packed at once


@dataclass(frozen=True)
class Packed:
    """A model's weights in one blob, with the index of their places."""

    blob: Bytes
    index: Json
    lender: "Packed | None" = None  # a drafting head's target

    def matrix(self, linear: Linear) -> Json:
        """Gives the fields of an operation that multiplies by it. Floats have no type."""
        if self.lender and _key(linear) not in self.index["matrices"]:
            lent = self.lender.matrix(linear)
            return lent | {"weights": BORROWED + lent["weights"]}
        return dict(self.index["matrices"][_key(linear)])

    @property
    def coarse_head(self) -> Json | None:
        """Likewise. Only a draft has one."""
        return cast(Json | None, self.index["matrices"].get(_COARSE_HEAD))

    def vector(self, name: str) -> int:
        return int(self.index["vectors"][name])

    def number(self, vector: Vector) -> float:
        return float(self.blob[self.vector(vector.name) :][:4].view(np.float32)[0])

    def bias(self, linear: Linear) -> int:
        return self.vector(_key(linear))

    def fit(self, description: D) -> D:
        """Returns the description with the numbers that the weights' file holds."""
        return replace(description, embedding_scale=self.index["embedding_scale"])


class Packer:
    """A plan of the blob, which checks every weight when it is made, and packs them when asked."""

    def __init__(
        self,
        description: Description,
        weights: TensorIndex,
        output_ids: Sequence[int] | None,
        drafts: bool,
        lender: TensorIndex | None = None,
    ) -> None:
        """Of what a head borrows from the `lender`, it packs only a trimmed or a coarse copy."""
        held = weights.get(EMBEDDING_SCALE)
        scale = held.floats().item() if held else description.embedding_scale
        self.size, self._jobs = 0, list[Callable[[], Bytes]]()
        self._places: dict[object, int] = {}
        self.index: Json = {"matrices": {}, "vectors": {}, "embedding_scale": scale}
        for linear in description.linears():
            self._add_linear(linear, weights)
        head = description.output
        scoring = _integers((lender if lender and head.is_borrowed else weights).matrix(head))
        rows = tuple(output_ids or ()) or head.taken
        if output_ids or not head.is_borrowed:
            self._add_matrix(_key(head), scoring, rows)
        if drafts and (coarse := coarse_copy(scoring, len(rows))):
            self._add_matrix(_COARSE_HEAD, coarse, rows)
        for embedding in description.embeddings:
            self._add_matrix(_key(embedding), _integers(weights.matrix(embedding)), embedding.taken)
        self._add_vectors(description, weights)

    def pieces(self) -> Iterator[Bytes]:
        """Yields the blob, a few matrices at a time, so that it need not fit in memory."""
        with ThreadPoolExecutor() as pool:
            for first in range(0, len(self._jobs), _AHEAD):
                yield from pool.map(lambda job: job(), self._jobs[first : first + _AHEAD])

    def _add_linear(self, linear: Linear, weights: TensorIndex) -> None:
        name, tensor = _key(linear), weights.matrix(linear)
        if linear.stack:
            self._add_stack(name, _integers(tensor), linear)
        elif tensor.quantized and not linear.keeps_floats:
            self._add_matrix(name, tensor.quantized(), linear.taken)
        else:
            place = self._add_floats(tensor.floats()[linear.taken, :])
            self.index["matrices"][name] = {"type": None, "weights": place, "rows": linear.outputs}
        if linear.has_bias:
            self._add_vector(name, weights.bias(linear)[..., linear.taken])

    def _add_matrix(self, name: str, matrix: Quantized, rows: Sequence[int]) -> None:
        """A tied head and its embedding are packed once."""
        size = load_executor().packed_bytes(matrix.format, len(rows))
        identity = matrix.place, matrix.format, rows
        if identity not in self._places:
            self._places[identity] = self._add(size, partial(_pack, matrix.read, rows, size))
        self._enter(name, matrix, self._places[identity], len(rows))

    def _add_stack(self, name: str, stack: Quantized, linear: Linear) -> None:
        """Experts are read one at a time, so that no whole stack is ever in private memory."""
        rows, size = linear.rows, load_executor().packed_bytes(stack.format, linear.rows)
        self._enter(name, stack, self.size, rows)
        for expert in range(*linear.stack):
            read = partial(stack.read_rows, slice(expert * rows, (expert + 1) * rows))
            self._add(size, partial(_pack, read, range(rows), size))

    def _enter(self, name: str, matrix: Quantized, place: int, rows: int) -> None:
        form = {"type": matrix.format.type.name, "group": matrix.format.group}
        self.index["matrices"][name] = form | {"weights": place, "rows": rows}

    def _add_vectors(self, description: Description, weights: TensorIndex) -> None:
        for norm in description.parts(Norm):
            ones = np.ones(norm.size, np.float32)
            self._add_vector(norm.name, weights.norm_weights(norm) if norm.has_weights else ones)
            if norm.is_centred:
                self._add_vector(f"{norm.name}.bias", weights.bias(norm))
        by_tap = {each.weights for each in description.parts(Convolution)}
        for vector in description.parts(Vector):
            values = weights.vector(vector)
            self._add_vector(vector.name, values.T if vector in by_tap else values)
        for number, mixer in description.attentions.items():
            if rope := mixer.rope:
                held = weights.get(name := ROPE.format(number))
                self._add_vector(name, held.floats() if held else np.array(rope.frequencies))
            if rope and rope.long_frequencies:
                self._add_vector(f"long_rope.{number}", np.array(rope.long_frequencies, np.float32))
            if rope and rope.axes:
                self._add_vector(f"axes.{number}", np.array(rope.axes, np.float32))

    def _add_vector(self, name: str, values: Floats) -> None:
        self.index["vectors"][name] = self._add_floats(values)

    def _add_floats(self, values: Floats) -> int:
        data = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)
        return self._add(data.size, partial(np.pad, data, (0, -data.size % ALIGNMENT)))

    def _add(self, size: int, job: Callable[[], Bytes]) -> int:
        place, self.size = self.size, self.size + size + -size % ALIGNMENT
        self._jobs.append(job)
        return place


def _integers(tensor: Tensor) -> Quantized:
    if not tensor.quantized:
        raise NotCoveredError(f"it holds {tensor.label} as floats")
    return tensor.quantized()


def _pack(read: Callable[[], Matrix], rows: Sequence[int], size: int) -> Bytes:
    panels = np.zeros(size + -size % ALIGNMENT, np.uint8)
    load_executor().pack(read(), np.array(rows, np.int64), panels[:size])
    return panels


def _key(linear: Linear) -> str:
    return f"{linear.name}[{linear.taken[0]}:]"
