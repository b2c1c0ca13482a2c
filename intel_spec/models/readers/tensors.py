"""Tensors, which lie in a mapped file or are made of one when they are read."""

import math
import mmap
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import GET_AGAIN, ModelError
from intel_spec.kernels.arithmetic import Bytes, Matrix, WeightFormat
from intel_spec.kernels.fields import FieldMatrix
from intel_spec.models.readers.rotation import Rotation

Floats = NDArray[np.float32]
AnyMatrix = Matrix | FieldMatrix

BITS = {"f32": 32, "f16": 16, "bf16": 16, "u8": 8, "i8": 8, "u4": 4, "i4": 4}
BITS |= {"f4e2m1": 4, "f8e8m0": 8}  # MXFP4's values and scales
BITS |= {"f8e4m3": 8}
INDEX_KINDS = {"i32": 32, "i64": 64}  # of a head's map of tokens
FLOAT_KINDS = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Quantized:
    """A matrix's own numbers, which have been checked, and are read only when they are needed.

    Its columns meet the inputs in the `order`, and after the `rotation`, if it has those.
    """

    format: WeightFormat
    place: Hashable  # equal for the same bytes of a file, as of a tied head and its embedding
    read_rows: Callable[[slice], AnyMatrix]  # those of a stack are counted through all its matrices
    order: NDArray[Any] | None = None
    rotation: Rotation | None = None

    def read(self) -> AnyMatrix:
        return self.read_rows(slice(None))


@dataclass(frozen=True)
class Tensor:
    """A type, a shape, and rows that are read only when they are needed.

    Its source is a file's own bytes, or else a function that gives its rows: as one array, or for
    a stack of experts as an array for each. A quantized matrix gives them as floats.
    """

    kind: str  # of the source's elements: one of BITS
    shape: tuple[int, ...]
    source: Bytes | Callable[[], Iterable[NDArray[Any]]]
    quantized: Callable[[], Quantized] | None = None  # which may raise NotCoveredError
    label: str = ""  # its name in a file that does not use the checkpoint's

    @classmethod
    def of(cls, values: Floats) -> "Tensor":
        return cls("f32", values.shape, lambda: values)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_mapped(self) -> bool:
        return not callable(self.source)

    def rows(self) -> Iterable[NDArray[Any]]:
        return self.source() if callable(self.source) else self.words

    def pieces(self) -> Iterable[NDArray[Any]]:
        """Gives it whole, or an expert at a time where the whole would have to be copied."""
        rows = self.rows()
        return [rows] if isinstance(rows, np.ndarray) else rows

    @property
    def data(self) -> Bytes:
        if not callable(self.source):
            return self.source
        rows = self.source()
        return np.ravel(rows if isinstance(rows, np.ndarray) else np.stack([*rows])).view(np.uint8)

    @property
    def words(self) -> NDArray[Any]:
        """Views each element's bits as an integer, which is enough to move it."""
        return self.data.view(f"u{BITS[self.kind] // 8}").reshape(self.shape)

    def floats(self) -> Floats:
        if self.kind == "bf16":
            values = (self.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            held = self.data.view(np.float16 if self.kind == "f16" else np.float32)
            values = held.astype(np.float32, copy=self.is_mapped)
        return values.reshape(self.shape)


def floats_of(kind: str, words: NDArray[Any]) -> Floats:
    """Takes some of a tensor's words, and gives floats that may be overwritten."""
    return Tensor(kind, words.shape, np.ravel(words).view(np.uint8)).floats()


def map_open_file(handle: IO[bytes]) -> Bytes:
    if not os.fstat(handle.fileno()).st_size:
        return np.zeros(0, np.uint8)
    # A map that may be written to would reserve as much memory as the file is large.
    return np.frombuffer(mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def map_file(file: Path) -> Bytes:
    try:
        with file.open("rb") as handle:
            return map_open_file(handle)
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error.strerror}. {GET_AGAIN}") from None


def cut_tensor(
    file: Path, data: Bytes, name: str, kind: str, shape: Sequence[Any], begin: Any, end: Any
) -> Tensor:
    """Takes a header's word for nothing."""
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise damaged(file, f"{name} has no valid shape or place")
    if (needed := -(-math.prod(shape) * (BITS | INDEX_KINDS)[kind] // 8)) != end - begin:
        raise damaged(file, f"{name} takes {end - begin} bytes, and its shape needs {needed}")
    if end > len(data):
        raise damaged(file, f"{name} ends {end - len(data)} bytes past the end of the file")
    return Tensor(kind, tuple(shape), data[begin:end])


def damaged(file: Path, fault: str) -> ModelError:
    return ModelError(f"{file} is damaged: {fault[:300]}. {GET_AGAIN}")
