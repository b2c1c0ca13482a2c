"""Lays a model's weights out as the executor reads them, in one blob with an index."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from intel_spec.engines.executor.packed.coarse import coarse_copy
from intel_spec.kernels.arithmetic import LANES, Bytes, WeightFormat
from intel_spec.kernels.executor import BORROWED, load_executor
from intel_spec.kernels.fields import FieldMatrix
from intel_spec.kernels.grids import packed_grid
from intel_spec.kernels.weight_types import WeightType
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers.floats import float_weights
from intel_spec.models.readers.index import EMBEDDING_SCALE, ROPE, TensorIndex
from intel_spec.models.readers.tensors import Floats, Quantized, Tensor
from intel_spec.models.storage.bundle import Json

D = TypeVar("D", bound=Description)

LAYOUT_VERSION = 6  # raise it when the blob, its index or a layout in csrc/arithmetic changes
ALIGNMENT = 64
_COARSE_HEAD = "coarse head"
_PIECE_WEIGHTS = 1 << 21  # about as many are packed at a time, so that they stay in the caches
_PIECE_STEP = 4 * LANES  # rows, whose panels fill whole lines
_AHEAD = 32  # pieces that are packed at once
_OFFSETS = "weights", "grid", "bias"


@dataclass(frozen=True)
class Packed:
    """A model's weights in one blob, with the index of their places."""

    blob: Bytes
    index: Json
    lender: "Packed | None" = None  # a drafting head's target

    def matrix(self, linear: Linear) -> Json:
        """Gives the fields of an operation that multiplies by it."""
        return self._fields("matrices", linear)

    def matrix_bytes(self, linear: Linear, fields: Json | None = None) -> int:
        """Gives the size of its panels, or of one expert's. `fields` may name a copy of it."""
        fields = fields or self.matrix(linear)
        form = WeightFormat(WeightType[fields["type"]], linear.inputs, fields["group"])
        size = load_executor().packed_bytes(form, fields["rows"])
        return size + -size % ALIGNMENT

    def reordering(self, linear: Linear) -> Json:
        """Gives those of the operation that its inputs need first, if any, and Hadamard's block."""
        return self._fields("reorderings", linear)

    def _fields(self, table: str, linear: Linear) -> Json:
        if self.lender and _key(linear) not in self.index["matrices"]:
            lent = self.lender._fields(table, linear)
            return lent | {name: BORROWED + lent[name] for name in _OFFSETS if name in lent}
        return dict(self.index[table].get(_key(linear), {}))

    @property
    def coarse_head(self) -> Json | None:
        """Gives the fields of its product. Only a draft has one."""
        return cast(Json | None, self.index["matrices"].get(_COARSE_HEAD))

    def vector(self, name: str) -> int:
        return int(self.index["vectors"][name])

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
        self.index: Json = {"matrices": {}, "reorderings": {}, "vectors": {}}
        self.index["embedding_scale"] = scale
        for linear in description.linears():
            self._add_linear(linear, weights)
        head = description.output
        scoring = _numbers((lender if lender and head.is_borrowed else weights).matrix(head))
        rows = tuple(output_ids or ()) or head.taken
        if output_ids or not head.is_borrowed:
            self._add_matrix(_key(head), scoring, rows)
        if drafts and (coarse := coarse_copy(scoring, len(rows))):
            self._add_matrix(_COARSE_HEAD, coarse, rows)
        for embedding in description.embeddings:
            self._add_linear(embedding, weights)
        self._add_vectors(description, weights)

    def pieces(self) -> Iterator[Bytes]:
        """Yields the blob, a few pieces at a time, so that it need not fit in memory."""
        with ThreadPoolExecutor() as pool:
            for first in range(0, len(self._jobs), _AHEAD):
                yield from pool.map(lambda job: job(), self._jobs[first : first + _AHEAD])

    def _add_linear(self, linear: Linear, weights: TensorIndex) -> None:
        name, tensor = _key(linear), weights.matrix(linear)
        matrix = _numbers(Tensor.of(tensor.floats()) if linear.keeps_floats else tensor)
        if linear.stack:
            self._add_stack(name, matrix, linear)
        else:
            self._add_matrix(name, matrix, linear.taken)
        if linear.has_bias:
            self._add_vector(name, weights.bias(linear)[..., linear.taken])

    def _add_matrix(self, name: str, matrix: Quantized, rows: Sequence[int]) -> None:
        """A tied head and its embedding are packed once."""
        identity = matrix.place, matrix.format, rows
        if identity not in self._places:
            self._places[identity] = self._add_panels(matrix, rows)
        self._enter(name, matrix, self._places[identity], len(rows))

    def _add_stack(self, name: str, stack: Quantized, linear: Linear) -> None:
        starts = range(0, linear.stack[0] * linear.rows, linear.rows)
        places = [self._add_panels(stack, range(at, at + linear.rows)) for at in starts]
        self._enter(name, stack, places[0], linear.rows)

    def _add_panels(self, matrix: Quantized, rows: Sequence[int]) -> int:
        """Rows are read a piece at a time, so that no large matrix is ever in private memory."""
        step = max(_PIECE_WEIGHTS // matrix.format.inputs // _PIECE_STEP, 1) * _PIECE_STEP
        place = self.size
        for piece in (rows[at : at + step] for at in range(0, len(rows), step)):
            size = load_executor().packed_bytes(matrix.format, len(piece))
            self._add(size, partial(_pack, matrix, piece))
        return place

    def _enter(self, name: str, matrix: Quantized, place: int, rows: int) -> None:
        kind, inputs, group = matrix.format
        fields = {"type": kind.name, "group": group, "weights": place, "rows": rows}
        if (grid := packed_grid(kind)).size:
            fields["grid"] = self._add_once(grid)
        self.index["matrices"][name] = fields
        order = np.arange(inputs) if matrix.order is None else matrix.order
        if matrix.rotation or (np.diff(order) != 1).any():
            reordering = {"weights": self._add_once(order.astype(np.uint32)), "size": inputs}
            if rotation := matrix.rotation:
                reordering |= {"bias": self._add_once(rotation.signs), "block": rotation.block}
            self.index["reorderings"][name] = reordering

    def _add_vectors(self, description: Description, weights: TensorIndex) -> None:
        for norm in description.parts(Norm):
            ones = np.ones(norm.width, np.float32)
            self._add_vector(norm.name, weights.norm_weights(norm) if norm.has_weights else ones)
            if norm.is_centred:
                self._add_vector(f"{norm.name}.bias", weights.bias(norm))
        taps = {each.weights: weights.taps(each) for each in description.parts(Convolution)}
        for vector in description.parts(Vector):
            self._add_vector(
                vector.name, taps[vector] if vector in taps else weights.vector(vector)
            )
        for number, mixer in description.attentions.items():
            if rope := mixer.rope:
                held = weights.get(name := ROPE.format(number))
                self._add_vector(name, held.floats() if held else np.array(rope.frequencies))
            if rope and rope.long_frequencies:
                self._add_vector(f"long_rope.{number}", np.array(rope.long_frequencies, np.float32))
            if rope and rope.axes:
                self._add_vector(f"axes.{number}", np.array(rope.axes, np.float32))

    def _add_vector(self, name: str, values: Floats) -> None:
        self.index["vectors"][name] = self._add_array(np.asarray(values, np.float32))

    def _add_once(self, values: NDArray[Any]) -> int:
        if (content := values.tobytes()) not in self._places:
            self._places[content] = self._add_array(values)
        return self._places[content]

    def _add_array(self, values: NDArray[Any]) -> int:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return self._add(data.size, partial(_padded, data))

    def _add(self, size: int, job: Callable[[], Bytes]) -> int:
        place, self.size = self.size, self.size + size + -size % ALIGNMENT
        self._jobs.append(job)
        return place


def _numbers(tensor: Tensor) -> Quantized:
    return tensor.quantized() if tensor.quantized else float_weights(tensor)


def _pack(source: Quantized, rows: Sequence[int]) -> Bytes:
    taken = np.array(rows, np.int64)
    first = int(taken.min()) // 2 * 2  # which starts a byte, whatever the length of a row
    matrix = source.read_rows(slice(first, int(taken.max()) + 1))
    if isinstance(matrix, FieldMatrix):
        return _padded(matrix.panels(taken - first))
    panels = np.zeros(load_executor().packed_bytes(matrix.format, len(rows)), np.uint8)
    load_executor().pack(matrix, taken - first, panels)
    return _padded(panels)


def _padded(data: Bytes) -> Bytes:
    return np.pad(data, (0, spare)) if (spare := -data.size % ALIGNMENT) else data


def _key(linear: Linear) -> str:
    return f"{linear.name}[{linear.taken[0]}:]"
