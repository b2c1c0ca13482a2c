"""A checkpoint's quantized matrix in one form, whichever tool has packed it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import GROUP_STEP, Bytes, Matrix, WeightFormat, paired_nibbles
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.weight_types import WeightType
from intel_spec.models.readers import floats, mxfp4, nvfp4
from intel_spec.models.readers.tensors import AnyMatrix, Floats, Quantized, Tensor

Integers = NDArray[np.int16]
Order = NDArray[np.intp]


@dataclass(frozen=True)
class ScaledCodes:
    """Codes with the scales of their groups. Each function reads a slice of the rows."""

    kind: Literal["integer", "fp8", "mxfp4", "nvfp4"]
    bits: int
    shape: tuple[int, int]
    group: int  # inputs that share a scale, of which the last group may have fewer
    codes: Callable[[slice], Bytes]  # each row as a stream of bits, the lowest first
    scales: Callable[[slice], NDArray[Any]]  # [rows, groups]: floats, or an FP4 format's bytes
    zero_points: Callable[[slice], Integers] | None = None  # likewise, if not the middle code
    order: Order | None = None  # the inputs, sorted by their groups
    factor: float = 1.0  # of all of NVFP4's scales

    def as_tensor(self, name: str) -> Tensor:
        return Tensor("f32", self.shape, self._floats, partial(self._quantized, name), name)

    def _quantized(self, name: str) -> Quantized:
        if self.kind == "nvfp4" and self.shape[1] % nvfp4.GROUP:
            raise NotCoveredError(f"the rows of {name} are no multiple of {nvfp4.GROUP}")
        form = self._format()
        return Quantized(form, name, partial(self._matrix, form), self.order)

    def _floats(self) -> Floats:
        form, inputs = self._format(), self.shape[1]
        if self.kind == "integer":  # whose floats need whole groups
            form = form._replace(group=math.gcd(self.group, inputs))
        rows = self._matrix(form, slice(None)).floats()[:, :inputs]
        return rows if self.order is None else rows.take(np.argsort(self.order), axis=1)

    def _format(self) -> WeightFormat:
        inputs = self.shape[1]
        # The kernels pad a row by less than a step, so a short last group makes all groups short.
        padded = inputs + -inputs % GROUP_STEP
        group = padded if self.group >= inputs else math.gcd(self.group, padded)
        match self.kind:
            case "mxfp4":
                return mxfp4.format_of(inputs)
            case "nvfp4":
                return nvfp4.format_of(inputs)
            case "fp8":
                return floats.format_of(WeightType.FP8, inputs, group)
        scales = self.scales(slice(0, self.shape[0]))
        with np.errstate(over="ignore"):
            prefix = "" if (scales.astype(np.float16) == scales).all() else "OFFSET_"
        return WeightFormat(WeightType[f"{prefix}INT{4 if self.bits <= 4 else 8}"], inputs, group)

    def _matrix(self, form: WeightFormat, rows: slice) -> AnyMatrix:
        rows = slice(*rows.indices(self.shape[0]))
        codes, scales = self.codes(rows), self.scales(rows)
        if self.kind == "mxfp4":
            return mxfp4.matrix_of(codes, scales)
        if self.kind == "nvfp4":
            spare = -form.inputs % nvfp4.GROUP
            codes = np.pad(codes, ((0, 0), (0, spare // 2)))
            scales = np.pad(scales, ((0, 0), (0, spare // nvfp4.PART)))
            return nvfp4.matrix_of(codes, scales, self.factor)
        groups = np.arange(0, form.inputs, form.group) // self.group
        scales = scales.take(groups, axis=1)
        if self.kind == "fp8":
            return floats.matrix_of(form, codes, scales)
        if self.zero_points:
            zero_points = self.zero_points(rows).take(groups, axis=1)
        else:
            zero_points = np.full(scales.shape, 1 << (self.bits - 1), np.int16)
        codes = self._as_held(codes, form)
        matrix = Matrix(form, False, codes.ravel(), scales, zero_points)
        return with_offsets(matrix, form) if form.type.has_offsets else matrix

    def _as_held(self, codes: Bytes, form: WeightFormat) -> Bytes:
        """Widens integers to the format's bits, and sorts them by their groups."""
        inputs, bits = form.inputs, form.type.bits
        if bits == self.bits and self.order is None:
            return codes[:, : inputs * bits // 8]
        values = unpack(codes, self.bits, inputs)
        values = values if self.order is None else values.take(self.order, axis=1)
        return values if bits == 8 else paired_nibbles(values)


def with_offsets(matrix: Matrix, form: WeightFormat) -> Matrix:
    """Gives the weights of a matrix with zero points, in a format that has offsets instead."""
    return replace(matrix, format=form, zero_points=matrix.zero_points * matrix.scales)


def unpack(rows: Bytes, bits: int, count: int) -> Bytes:
    """Gives the first codes of each row, one to a byte."""
    if 8 % bits == 0:
        fields = [(rows >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=2).reshape(len(rows), -1)[:, :count]
    starts = np.arange(count) * bits
    low, high = (rows.take(starts // 8 + n, axis=1, mode="clip").astype(np.uint16) for n in (0, 1))
    codes = (low | high << 8) >> (starts % 8).astype(np.uint16)
    return np.asarray(codes & (2**bits - 1), np.uint8)
