"""Matrices of floats, which the kernels hold as they are."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import GROUP_STEP, WeightFormat
from intel_spec.kernels.fields import FieldMatrix
from intel_spec.kernels.weight_types import WeightType
from intel_spec.models.readers.tensors import Floats, Quantized, Tensor

_FP8_SHARE = 1 / 256  # of its value, as the kernels read an E4M3


def format_of(kind: WeightType, inputs: int, group: int | None = None) -> WeightFormat:
    """By default a row is one group."""
    return WeightFormat(kind, inputs, -(-min(group or inputs, inputs) // GROUP_STEP) * GROUP_STEP)


def matrix_of(form: WeightFormat, rows: NDArray[Any], scales: Floats) -> FieldMatrix:
    """Takes the bits of each row, and a scale for each of its groups."""
    values = np.ascontiguousarray(rows).view(f"u{form.type.bits // 8}")
    if spare := -form.inputs % form.group:
        values = np.pad(values, ((0, 0), (0, spare)))
    share = np.float32(_FP8_SHARE if form.type is WeightType.FP8 else 1)
    header = np.asarray(scales, np.float32).reshape(-1, 1) / share
    return FieldMatrix(form, len(rows), [header, values.reshape(-1, form.group)])


def float_weights(tensor: Tensor) -> Quantized:
    """A stack's rows are counted through all its matrices."""
    form = format_of(WeightType[tensor.kind.upper()], tensor.shape[-1])
    count = math.prod(tensor.shape[:-1])

    @functools.cache
    def pieces() -> list[NDArray[Any]]:
        return [each.reshape(-1, form.inputs) for each in tensor.pieces()]

    def read_rows(rows: slice) -> FieldMatrix:
        (start, stop, _), size = rows.indices(count), len(pieces()[0])
        places = range(start // size * size, stop, size)
        own = np.concatenate(
            [pieces()[at // size][max(start - at, 0) : stop - at] for at in places]
        )
        return matrix_of(form, own, np.ones(len(own), np.float32))

    return Quantized(form, id(tensor), read_rows)
