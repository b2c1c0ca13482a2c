"""Rounds some rows of a matrix to integers, with a scale and a zero point for each group.

The work is laid out as [group, column, row], so that numpy's inner loops run along the many rows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from intel_spec.export.rounding.inputs import Feedback
from intel_spec.models.readers.tensors import Floats

# The scales that are tried, as shares of the one that just spans a group. Clipping a weight by
# more than half a step is safe only if the importance of its column is known.
_CAUTIOUS_SHARES = 1.0, 0.97, 0.94
_SHARES = 1.01, 0.96, 0.91, 0.86
_FURTHER_SHARES, _WIDE_GROUP = (0.79, 0.72, 0.64, 0.56), 256
_LEAST_SCALE = 2.0**-23  # which float16 still holds
_CACHED_WEIGHTS = 1 << 16
_STRIP = 32  # rows, of which a transposition keeps a line each in the cache


@dataclass(frozen=True)
class Precision:
    """The integers of one matrix."""

    bits: int
    is_symmetric: bool
    group: int | None = None  # None is per channel

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1


class Rounded(NamedTuple):
    """Weights as (integers - zero points) * scales. Symmetric ones have the middle as theirs."""

    integers: NDArray[np.uint8]  # [row, column]
    scales: NDArray[np.float16]  # [row, group]
    zero_points: NDArray[np.uint8]


def round_rows(weights: Floats, precision: Precision, feedback: Feedback | None = None) -> Rounded:
    """It may overwrite the weights. INT8 is fine enough to need no search."""
    rows, inputs = weights.shape
    columns = weights.T if precision.bits == 8 else _transposed(weights)
    groups = columns.reshape(-1, precision.group or inputs, rows)
    if precision.bits == 8:
        scales, zero_points = _grid(groups.min(1), groups.max(1), 1, precision)
    else:
        scales, zero_points = _search(groups, precision, feedback)
    if feedback:
        integers = _round_in_turn(columns, scales, zero_points, precision, feedback)
    else:
        groups *= 1 / scales[:, None]
        np.rint(groups, out=groups)
        groups += zero_points[:, None]
        integers = groups.clip(0, precision.top, out=groups).astype(np.uint8).reshape(inputs, rows)
    return Rounded(
        integers.T if precision.bits == 8 else _transposed(integers),
        scales.T.astype(np.float16),
        zero_points.T.astype(np.uint8),
    )


def _grid(low: Floats, high: Floats, share: float, precision: Precision) -> tuple[Floats, Floats]:
    if precision.is_symmetric:  # the sign of a scale gives the longer side the extra step
        peaks: Floats = np.where(-low >= high, low, high)
        scales = _storable(peaks * np.float32(-share / precision.middle))
        return scales, np.full_like(scales, precision.middle)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    scales = _storable((high - low) * (share / precision.top))
    return scales, np.rint((precision.top - (high + low) / scales) / 2).clip(0, precision.top)


def _storable(scales: Floats) -> Floats:
    held = np.copysign(np.maximum(np.abs(scales), _LEAST_SCALE), scales)
    return np.asarray(held.astype(np.float16).astype(np.float32))


def _search(
    groups: Floats, precision: Precision, feedback: Feedback | None
) -> tuple[Floats, Floats]:
    count, size, rows = groups.shape
    shares: tuple[float, ...] = _CAUTIOUS_SHARES
    importance = np.ones((count, 1, size), np.float32)
    if feedback:
        shares = _SHARES + _FURTHER_SHARES if size >= _WIDE_GROUP else _SHARES
        importance = feedback.importance.reshape(importance.shape)
    scales, zero_points = np.empty((2, count, rows), np.float32)
    step = max(1, _CACHED_WEIGHTS // (size * rows))
    for part in (slice(first, first + step) for first in range(0, count, step)):
        scales[part], zero_points[part] = _best_grid(
            groups[part], importance[part], shares, precision
        )
    return scales, zero_points


def _best_grid(
    groups: Floats, importance: Floats, shares: tuple[float, ...], precision: Precision
) -> tuple[Floats, Floats]:
    """Rounds on a few grids, fits each one's scale by least squares, and takes the least error."""
    low, high = groups.min(1), groups.max(1)
    steps, products = np.empty_like(groups), np.empty_like(groups)
    scales, zero_points = np.ones_like(low), np.zeros_like(low)
    most = np.full_like(low, -1)
    for share in shares:
        tried, points = _grid(low, high, share, precision)
        np.rint(np.multiply(groups, 1 / tried[:, None], out=steps), out=steps)
        np.maximum(steps, -points[:, None], out=steps)
        np.minimum(steps, precision.top - points[:, None], out=steps)
        overlaps = (importance @ np.multiply(steps, groups, out=products))[:, 0]
        squares = (importance @ np.square(steps, out=steps))[:, 0]
        fitted = overlaps / np.maximum(squares, np.finfo(np.float32).tiny)
        explained = fitted * overlaps  # the error is what this leaves of the weights' own energy
        is_better = explained > most
        most = np.maximum(most, explained)
        scales = np.where(is_better, fitted, scales)
        zero_points = np.where(is_better, points, zero_points)
    return _storable(scales), zero_points


def _round_in_turn(
    columns: Floats, scales: Floats, zero_points: Floats, precision: Precision, feedback: Feedback
) -> NDArray[np.uint8]:
    """Each step moves its columns against the errors so far, and then rounds them."""
    integers = np.empty(columns.shape, np.uint8)
    errors = np.zeros((len(feedback.steps[0].directions), columns.shape[1]), np.float32)
    for step in feedback.steps:
        groups = step.columns // (precision.group or len(columns))
        exact, own_scales, points = columns[step.columns], scales[groups], zero_points[groups]
        values = exact - step.response @ errors
        values /= own_scales
        np.rint(values, out=values)
        values += points
        integers[step.columns] = values.clip(0, precision.top, out=values)
        values -= points
        values *= own_scales
        values -= exact
        errors += step.directions @ values
    return integers


def _transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for first in range(0, len(matrix), _STRIP):
        result[:, first : first + _STRIP] = matrix[first : first + _STRIP].T
    return result
