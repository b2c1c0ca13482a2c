"""What both compiled libraries offer: the instruction sets, and the packing of weights."""

import ctypes
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.ctypeslib import ndpointer
from numpy.typing import NDArray

from intel_spec.kernels.builds import NotCoveredError

logger = logging.getLogger(__name__)

PAGE_TOKENS = 32
LANES = 16
AMX = "amx"
INSTRUCTION_SETS = (AMX, "avx512_vnni", "avx_vnni", "avx512", "avx2")  # the fastest first
_GROUP_STEP = 32

Bytes = NDArray[np.uint8]


class WeightFormat(NamedTuple):
    """As in csrc/arithmetic/layout.hpp."""

    bits: int
    inputs: int
    group: int
    is_wide: bool = False
    is_fp4: bool = False

    @classmethod
    def of(cls, bits: int, inputs: int, group: int) -> "WeightFormat":
        if group != inputs and group % _GROUP_STEP:
            raise NotCoveredError(
                f"the model's weights are in groups of {group}; "
                f"export it with a group size that is a multiple of {_GROUP_STEP}"
            )
        return cls(bits, inputs, -(-group // _GROUP_STEP) * _GROUP_STEP)


@dataclass(frozen=True)
class Matrix:
    """Holds integer weights, each of which stands for (weight - zero point) * scale.

    In a wide format the scales are float32, offsets take the zero points' place, and a weight
    stands for weight * scale - offset.
    """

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
        size = self.format.inputs * self.format.bits // 8
        weights = self.weights[: self.rows * size].reshape(-1, size)[first::2].ravel()
        return Matrix(
            self.format, self.signed, weights, self.scales[first::2], self.zero_points[first::2]
        )

    def part(self, rows: slice) -> "Matrix":
        """The first of the rows must start a byte."""
        first = (rows.start or 0) * self.format.inputs * self.format.bits // 8
        others = self.scales[rows], self.zero_points[rows]
        return Matrix(self.format, self.signed, self.weights[first:], *others)


class Arithmetic:
    def __init__(self, path: Path) -> None:
        self.functions, size = ctypes.CDLL(str(path)), ctypes.c_size_t

        form: list[Any] = [size, size, size, ctypes.c_bool]
        numbers = array_of(None)
        self._packed_bytes = self.functions.intel_spec_packed_bytes
        self._packed_bytes.argtypes, self._packed_bytes.restype = [*form, size], size

        source = [array_of(np.uint8), ctypes.c_bool, numbers, numbers]
        self._pack = self.functions.intel_spec_pack
        self._pack.argtypes = [*form, *source, array_of(np.int64), size, array_of(np.uint8)]
        self._pack.restype = None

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
        """The tile code has met only a model of AMX, so each CPU must first prove it right."""
        names = [name for name in INSTRUCTION_SETS if self.supports(name.encode())]
        if AMX in names and not self.agrees(AMX.encode()):
            logger.warning(
                "The AMX kernels give wrong sums here, and are not used. Please report it."
            )
            names.remove(AMX)
        return names

    def packed_bytes(self, form: WeightFormat, rows: int) -> int:
        return int(self._packed_bytes(*form[:4], rows))

    def pack(self, matrix: Matrix, rows: NDArray[np.int64], panels: Bytes) -> None:
        """Lays these rows out in zeroed memory. The C side trusts these sizes."""
        bits, inputs, group, is_wide, _ = matrix.format
        shape = matrix.rows, -(-inputs // group)
        if not (
            matrix.scales.shape == matrix.zero_points.shape == shape
            and 8 * matrix.weights.size >= matrix.rows * inputs * bits
            and 0 <= rows.min() <= rows.max() < matrix.rows
            and panels.size == self.packed_bytes(matrix.format, len(rows))
        ):
            raise ValueError("a matrix does not have the sizes of its format")
        # A file aligns nothing.
        scales = np.require(matrix.scales, np.float32 if is_wide else np.float16, ["C", "A"])
        zero_points = np.require(
            matrix.zero_points, np.float32 if is_wide else np.int16, ["C", "A"]
        )
        source = matrix.weights, matrix.signed, scales, zero_points
        self._pack(*matrix.format[:4], *source, rows, len(rows), panels)


def array_of(dtype: type | None) -> Any:
    return ndpointer(dtype, flags=["C", "A"])


def integer_values(data: Bytes, bits: int, is_signed: bool, count: int) -> NDArray[np.int16]:
    if bits == 8:
        return (data.view(np.int8) if is_signed else data)[:count].astype(np.int16)
    values = np.stack([data & 15, data >> 4], axis=1).reshape(-1)[:count].astype(np.int16)
    return (values ^ 8) - 8 if is_signed else values
