"""Lays a model's weights out as the executor reads them, in one blob with an index."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from intel_spec.backends.native.coarse import coarse_copy
from intel_spec.kernels.arithmetic import Bytes
from intel_spec.kernels.executor import load_executor
from intel_spec.models.bundle import Json
from intel_spec.models.description import Description, Linear
from intel_spec.models.readers.integers import IntegerWeights, Stored
from intel_spec.models.readers.tensors import Floats

LAYOUT_VERSION = 1  # raise it when the blob, its index or csrc/arithmetic/layout.hpp changes
ALIGNMENT = 64
_COARSE_HEAD = "coarse head"
_AHEAD = 8  # matrices that are packed at once


@dataclass(frozen=True)
class Packed:
    blob: Bytes
    index: Json

    def matrix(self, linear: Linear) -> Json:
        """Gives the fields of an operation that multiplies by it."""
        return dict(self.index["matrices"][_key(linear)])

    @property
    def coarse_head(self) -> Json | None:
        """Likewise. Only a draft has one."""
        return cast(Json | None, self.index["matrices"].get(_COARSE_HEAD))

    def vector(self, name: str) -> int:
        return int(self.index["vectors"][name])

    def bias(self, linear: Linear) -> int:
        return self.vector(_key(linear))

    def fit(self, description: Description) -> Description:
        """Returns the description with the numbers that the weights' file holds."""
        caps = zip(description.blocks, self.index["caps"], strict=False)  # an early exit has fewer
        blocks = tuple(replace(block, mixer=replace(block.mixer, cap=cap)) for block, cap in caps)
        return replace(description, blocks=blocks, embedding_scale=self.index["embedding_scale"])


class Packer:
    """Reads and checks every weight when it is made, and packs them only when asked."""

    def __init__(
        self,
        description: Description,
        weights: IntegerWeights,
        head_ids: Sequence[int] | None,
        drafts: bool,
    ) -> None:
        description = weights.fit(description)
        self.size, self._jobs = 0, list[Callable[[], Bytes]]()
        self._places: dict[object, int] = {}
        self.index: Json = {
            "matrices": {},
            "vectors": {},
            "caps": [block.mixer.cap for block in description.blocks],
            "embedding_scale": description.embedding_scale,
        }
        for linear in description.linears():
            self._add_matrix(_key(linear), weights.matrix(linear), linear.taken)
            if linear.has_bias:
                self._add_vector(_key(linear), weights.bias(linear)[linear.taken])
        head, embedding = description.head, description.embedding
        scoring, rows = weights.matrix(head), tuple(head_ids or ()) or head.taken
        self._add_matrix(_key(head), scoring, rows)
        if drafts and (coarse := coarse_copy(scoring, len(rows))):
            self._add_matrix(_COARSE_HEAD, coarse, rows)
        self._add_matrix(_key(embedding), weights.embedding(embedding), embedding.taken)
        for norm in description.norms():
            self._add_vector(norm.name, weights.norm_weights(norm))
            if norm.is_centred:
                self._add_vector(f"{norm.name}.bias", weights.norm_bias(norm))
        for number, block in enumerate(description.blocks):
            if rope := block.mixer.rope:
                self._add_vector(f"rope.{number}", np.array(rope.frequencies, np.float32))

    def pieces(self) -> Iterator[Bytes]:
        """Yields the blob, a few matrices at a time, so that it need not fit in memory."""
        with ThreadPoolExecutor() as pool:
            for first in range(0, len(self._jobs), _AHEAD):
                yield from pool.map(lambda job: job(), self._jobs[first : first + _AHEAD])

    def _add_matrix(self, name: str, matrix: Stored, rows: Sequence[int]) -> None:
        """A tied head and its embedding are packed once."""
        size = load_executor().packed_bytes(*matrix.format, len(rows))
        identity = matrix.place, matrix.format, rows
        if identity not in self._places:
            self._places[identity] = self._add(size, partial(_pack, matrix, rows, size))
        entry = matrix.format._asdict() | {"weights": self._places[identity], "rows": len(rows)}
        del entry["inputs"]
        self.index["matrices"][name] = entry

    def _add_vector(self, name: str, values: Floats) -> None:
        data = np.ascontiguousarray(values, np.float32).view(np.uint8)
        padded = np.pad(data, (0, -data.size % ALIGNMENT))
        self.index["vectors"][name] = self._add(data.size, lambda: padded)

    def _add(self, size: int, job: Callable[[], Bytes]) -> int:
        place, self.size = self.size, self.size + size + -size % ALIGNMENT
        self._jobs.append(job)
        return place


def _pack(matrix: Stored, rows: Sequence[int], size: int) -> Bytes:
    panels = np.zeros(size + -size % ALIGNMENT, np.uint8)
    load_executor().pack(matrix.read(), np.array(rows, np.int64), panels[:size])
    return panels


def _key(linear: Linear) -> str:
    return f"{linear.name}[{linear.taken.start}:]"
