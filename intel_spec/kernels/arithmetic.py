"""What both compiled libraries offer: the instruction sets, and the packing of weights."""

import ctypes
import itertools
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.ctypeslib import ndpointer
from numpy.typing import NDArray

from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.weight_types import WeightType

logger = logging.getLogger(__name__)

PAGE_TOKENS = 32
KEPT_TOKENS = 2 * PAGE_TOKENS  # of a prefix, in each of its files on disk
LANES = 16
AMX = "amx"
INSTRUCTION_SETS = (AMX, "avx512_vnni", "avx_vnni", "avx512", "avx2")  # the fastest first
GROUP_STEP = 32

Bytes = NDArray[np.uint8]


class WeightFormat(NamedTuple):
    """A matrix's type, the length of its rows, and how many inputs share a scale."""

    type: WeightType
    inputs: int
    group: int

    @classmethod
    def of(cls, bits: int, inputs: int, group: int) -> "WeightFormat":
        """Gives the format of NNCF's integers."""
        if group != inputs and group % GROUP_STEP:
            raise NotCoveredError(
                f"the model's weights are in groups of {group}; "
                f"export it with a group size that is a multiple of {GROUP_STEP}"
            )
        return cls(WeightType[f"INT{bits}"], inputs, -(-group // GROUP_STEP) * GROUP_STEP)


@dataclass(frozen=True)
class Matrix:
    """Rows of integer weights, with the scales and the zero points or offsets of their groups."""

    format: WeightFormat
    signed: bool
    weights: Bytes  # row by row, with the low nibble first; a view of the file's own bytes
    scales: NDArray[Any]  # [rows, groups]
    zero_points: NDArray[Any]  # [rows, groups]

    @property
    def rows(self) -> int:
        return len(self.scales)

    def every_other(self, first: int) -> "Matrix":
        """Takes every other row. Each must start a byte."""
        size = self.format.inputs * self.format.type.bits // 8
        weights = self.weights[: self.rows * size].reshape(-1, size)[first::2].ravel()
        return Matrix(
            self.format, self.signed, weights, self.scales[first::2], self.zero_points[first::2]
        )

    def part(self, rows: slice) -> "Matrix":
        """The first of the rows must start a byte."""
        first = (rows.start or 0) * self.format.inputs * self.format.type.bits // 8
        others = self.scales[rows], self.zero_points[rows]
        return Matrix(self.format, self.signed, self.weights[first:], *others)

    def floats(self) -> NDArray[np.float32]:
        kind, inputs, _ = self.format
        values = integer_values(self.weights, kind.bits, self.signed, self.rows, inputs)
        groups = values.reshape(*self.scales.shape, -1)
        scales, points = (e[..., None].astype(np.float32) for e in (self.scales, self.zero_points))
        floats = groups * scales - points if kind.has_offsets else (groups - points) * scales
        return np.asarray(floats).reshape(self.rows, inputs)


class Arithmetic:
    """A compiled library, with the instruction sets that this CPU can run."""

    def __init__(self, path: Path) -> None:
        self.functions, size = ctypes.CDLL(str(path)), ctypes.c_size_t

        name_of = self.functions.intel_spec_weight_type
        name_of.argtypes, name_of.restype = [size], ctypes.c_char_p
        names = itertools.takewhile(bool, map(name_of, itertools.count()))
        self.type_codes = {WeightType[name.decode()]: code for code, name in enumerate(names)}

        form: list[Any] = [size, size, size]
        numbers = array_of(None)
        self._packed_bytes = self.functions.intel_spec_packed_bytes
        self._packed_bytes.argtypes, self._packed_bytes.restype = [*form, size], size

        source = [array_of(np.uint8), ctypes.c_bool, numbers, numbers]
        self._pack = self.functions.intel_spec_pack
        self._pack.argtypes = [*form, *source, array_of(np.int64), size, array_of(np.uint8)]
        self._pack.restype = None

        self._unpack = self.functions.intel_spec_unpack
        given = [array_of(np.uint16), array_of(np.uint8), size]
        self._unpack.argtypes, self._unpack.restype = [*form, *given, array_of(np.float32)], None

        self.multiply_idly = self.functions.intel_spec_multiply_idly
        self.multiply_idly.argtypes = [ctypes.c_char_p, ctypes.c_bool, size]
        self.multiply_idly.restype = size

        self.supports, self.agrees = (
            self.functions.intel_spec_supports,
            self.functions.intel_spec_agrees,
        )
        for question in self.supports, self.agrees:
            question.argtypes, question.restype = [ctypes.c_char_p], ctypes.c_bool
        self.instruction_sets = self.find_instruction_sets()
        if not self.instruction_sets:
            raise NotCoveredError("this CPU lacks AVX2; use one that has it")

    def find_instruction_sets(self) -> list[str]:
        """The tile code has met only an emulator, so each CPU must first prove it right."""
        names = [name for name in INSTRUCTION_SETS if self.supports(name.encode())]
        if AMX in names and not self.agrees(AMX.encode()):
            logger.warning(
                "The AMX kernels give wrong sums here, and are not used. Please report it."
            )
            names.remove(AMX)
        return names

    def numbers_of(self, form: WeightFormat) -> tuple[int, int, int]:
        """Gives a format as the C side takes it."""
        return self.type_codes[form.type], form.inputs, form.group

    def packed_bytes(self, form: WeightFormat, rows: int) -> int:
        return int(self._packed_bytes(*self.numbers_of(form), rows))

    def pack(self, matrix: Matrix, rows: NDArray[np.int64], panels: Bytes) -> None:
        """Lays these rows out in zeroed memory. The C side trusts these sizes."""
        kind, inputs, group = matrix.format
        shape = matrix.rows, -(-inputs // group)
        if not (
            matrix.scales.shape == matrix.zero_points.shape == shape
            and 8 * matrix.weights.size >= matrix.rows * inputs * kind.bits
            and 0 <= rows.min() <= rows.max() < matrix.rows
            and panels.size == self.packed_bytes(matrix.format, len(rows))
        ):
            raise ValueError("a matrix does not have the sizes of its format")
        types = (np.float32, np.float32) if kind.has_offsets else (np.float16, np.int16)
        scales = np.require(matrix.scales, types[0], ["C", "A"])  # a file aligns nothing
        zero_points = np.require(matrix.zero_points, types[1], ["C", "A"])
        source = matrix.weights, matrix.signed, scales, zero_points
        self._pack(*self.numbers_of(matrix.format), *source, rows, len(rows), panels)

    def unpack(
        self, form: WeightFormat, grid: NDArray[np.uint16], panels: Bytes, rows: int
    ) -> NDArray[np.float32]:
        weights = np.empty((rows, form.inputs), np.float32)
        self._unpack(*self.numbers_of(form), grid, panels, rows, weights)
        return weights


def array_of(dtype: type | None) -> Any:
    return ndpointer(dtype, flags=["C", "A"])


def nibbles_of(data: Bytes) -> Bytes:
    """Gives each nibble as a byte, the low one first."""
    words = data.astype(np.uint16)
    return np.asarray((words | words << 4) & 0x0F0F).view(np.uint8)


def paired_nibbles(nibbles: Bytes) -> Bytes:
    """Undoes `nibbles_of`, along the last axis."""
    words = np.ascontiguousarray(nibbles).view("<u2")
    return np.asarray((words | words >> 4).astype(np.uint8))


def integer_values(data: Bytes, bits: int, is_signed: bool, *shape: int) -> NDArray[np.int16]:
    count = math.prod(shape)
    if bits == 8:
        return (data.view(np.int8) if is_signed else data)[:count].astype(np.int16).reshape(shape)
    values = nibbles_of(data[: -(-count // 2)])[:count].astype(np.int16)
    return ((values ^ 8) - 8 if is_signed else values).reshape(shape)
