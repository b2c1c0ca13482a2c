"""A 4-bit copy of a draft's head. It finds the likeliest tokens, and the head then scores those."""

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import Matrix, WeightFormat, integer_values
from intel_spec.models.readers.integers import Stored

REFINED = 16  # of its best columns, with their neighbours
_LEAST_ROWS = 4096  # below which the second reading would cost as much as the copy saves
_GROUP, _STEPS = 64, 15
_ROWS_AT_ONCE = 2048


def coarse_copy(head: Stored, rows: int) -> Stored | None:
    """Gives None where it would not pay, or its groups do not fit."""
    if head.format.bits == 4 or rows < _LEAST_ROWS or head.format.inputs % _GROUP:
        return None
    form = WeightFormat(4, head.format.inputs, _GROUP)
    return Stored(
        form, (head.place, "coarse"), lambda rows: _round_again(head.read_rows(rows), form)
    )


def _round_again(head: Matrix, form: WeightFormat) -> Matrix:
    parts = []
    for first in range(0, head.rows, _ROWS_AT_ONCE):
        groups = _floats(head, slice(first, first + _ROWS_AT_ONCE)).reshape(-1, _GROUP)
        low, high = np.minimum(groups.min(axis=1), 0), np.maximum(groups.max(axis=1), 0)
        scales = np.maximum((high - low) / _STEPS, np.finfo(np.float16).tiny)
        zero_points = np.rint(-low / scales)
        steps = np.rint(groups / scales[:, None] + zero_points[:, None]).clip(0, _STEPS)
        nibbles = steps.astype(np.uint8).reshape(-1, 2)
        parts.append((nibbles[:, 0] | nibbles[:, 1] << 4, scales, zero_points))
    weights, scales, zero_points = map(np.concatenate, zip(*parts, strict=True))
    shape = head.rows, -1
    return Matrix(form, False, weights, scales.reshape(shape), zero_points.reshape(shape))


def _floats(head: Matrix, rows: slice) -> NDArray[np.float32]:
    """Dequantizes these rows of 8-bit weights. A damaged one becomes zeros."""
    data = head.weights[: head.rows * head.format.inputs].reshape(head.rows, -1)[rows]
    scales, points = (
        each[rows, :, None].astype(np.float32) for each in (head.scales, head.zero_points)
    )
    values = integer_values(data.ravel(), 8, head.signed, data.size).reshape(*scales.shape[:2], -1)
    with np.errstate(invalid="ignore"):
        floats = values * scales - points if head.format.is_wide else (values - points) * scales
    return np.asarray(np.nan_to_num(floats, posinf=0, neginf=0))
