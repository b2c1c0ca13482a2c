"""A 4-bit copy of a draft's head. It finds the likeliest tokens, and the head then scores those."""

from dataclasses import replace

import numpy as np

from intel_spec.kernels.arithmetic import Matrix, WeightFormat, paired_nibbles
from intel_spec.kernels.weight_types import WeightType
from intel_spec.models.readers.tensors import AnyMatrix, Quantized

REFINED = 16  # of its best columns, with their neighbours
_LEAST_ROWS = 4096  # below which the second reading would cost as much as the copy saves
_GROUP, _STEPS = 64, 15


def coarse_copy(head: Quantized, rows: int) -> Quantized | None:
    """Gives None where it would not pay, or its groups do not fit."""
    if head.format.type.bits <= 4 or rows < _LEAST_ROWS or head.format.inputs % _GROUP:
        return None
    form = WeightFormat(WeightType.INT4, head.format.inputs, _GROUP)

    def read_rows(rows: slice) -> Matrix:
        return _round_again(head.read_rows(rows), form)

    return replace(head, format=form, place=(head.place, "coarse"), read_rows=read_rows)


def _round_again(head: AnyMatrix, form: WeightFormat) -> Matrix:
    with np.errstate(invalid="ignore"):  # a damaged weight becomes zero
        floats = head.floats()
    groups = np.nan_to_num(floats, posinf=0, neginf=0).reshape(-1, _GROUP)
    low, high = np.minimum(groups.min(axis=1), 0), np.maximum(groups.max(axis=1), 0)
    scales = np.maximum((high - low) / _STEPS, np.finfo(np.float16).tiny)
    zero_points = np.rint(-low / scales)
    steps = np.rint(groups / scales[:, None] + zero_points[:, None]).clip(0, _STEPS)
    weights, shape = paired_nibbles(steps.astype(np.uint8)).ravel(), (head.rows, -1)
    return Matrix(form, False, weights, scales.reshape(shape), zero_points.reshape(shape))
