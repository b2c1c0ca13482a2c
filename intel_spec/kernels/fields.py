"""Matrices of floats and of coded types, which csrc/arithmetic/codings.hpp describes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import LANES, Bytes, WeightFormat
from intel_spec.kernels.executor import load_executor
from intel_spec.kernels.grids import packed_grid

Fields = list[NDArray[Any]]  # each [row and group, number], where a line's number is four bytes

_PAIRS_IN_WORD, _TRIT_LINES = 5, 13


@dataclass(frozen=True)
class FieldMatrix:
    """Rows whose groups are lists of numbers. A panel has each number of its rows side by side."""

    format: WeightFormat
    rows: int
    fields: Fields
    factors: NDArray[np.float32] | None = None  # [row], with which a panel begins

    def every_other(self, first: int) -> "FieldMatrix":
        by_row = (each.reshape(self.rows, -1, each.shape[1]) for each in self.fields)
        fields = [each[first::2].reshape(-1, each.shape[2]) for each in by_row]
        factors = None if self.factors is None else self.factors[first::2]
        return FieldMatrix(self.format, len(range(first, self.rows, 2)), fields, factors)

    def panels(self, rows: NDArray[np.int64]) -> Bytes:
        taken = np.pad(rows, (0, -len(rows) % LANES), "edge")
        count, groups = len(taken) // LANES, -(-self.format.inputs // self.format.group)
        panels = np.empty((count, load_executor().packed_bytes(self.format, LANES)), np.uint8)
        start, at = 0 if self.factors is None else LANES * self.factors.itemsize, 0
        if self.factors is not None:
            panels[:, :start].view(np.float32)[:] = self.factors[taken].reshape(count, LANES)
        body = panels[:, start:].reshape(count, groups, -1)
        for field in self.fields:
            numbers = field.reshape(self.rows, -1)[taken].reshape(count, LANES, groups, -1)
            place = body[..., at : (at := at + LANES * numbers[0, 0, 0].nbytes)].view(field.dtype)
            place.reshape(count, groups, -1, LANES)[:] = numbers.transpose(0, 2, 3, 1)
        if at != body.shape[2]:
            raise ValueError("a matrix does not have the sizes of its format")
        return panels.reshape(-1)

    def floats(self) -> NDArray[np.float32]:
        panels, grid = self.panels(np.arange(self.rows)), packed_grid(self.format.type)
        return load_executor().unpack(self.format, grid, panels, self.rows)


def planes(values: NDArray[Any], bits: int) -> Fields:
    """Lays a field out. The values are [group, value], and have at most 8 bits."""
    steps = np.ascontiguousarray(values, np.uint8).view(np.uint32)
    found, done = [], 0
    while done < bits:
        width = 1 << (bits - done).bit_length() - 1
        own = steps if width == bits else steps >> done & 0x01010101 * (2**width - 1)
        lines = own.reshape(len(steps), -1, 8 // width)
        found.append(plane := lines[..., 0].copy())
        for step in range(1, 8 // width):
            plane |= lines[..., step] << step * width
        done += width
    return found


def trit_lines(trits: Bytes) -> NDArray[np.uint32]:
    """Lays groups of 256 trits out."""
    steps = np.ascontiguousarray(trits).view(np.uint32)
    pairs = (steps[:, ::2] + 3 * steps[:, 1::2]).view(np.uint8)
    # From [line, pair of steps, word, byte] to the order in which each word's digits are taken.
    digits = np.zeros((2, len(trits), _TRIT_LINES * _PAIRS_IN_WORD), np.uint8)
    by_word = pairs.reshape(len(trits), -1, 2, 2, 2)
    for word, byte, pair in np.ndindex(2, 2, 2):
        digits[word, :, 2 * byte + pair : -1 : 4] = by_word[:, :, pair, word, byte]
    numbers = np.zeros((2, len(trits), _TRIT_LINES), np.uint32)
    for place in range(_PAIRS_IN_WORD):
        numbers = numbers * 9 + digits[..., place::_PAIRS_IN_WORD]
    whole = 9**_PAIRS_IN_WORD
    low, high = ((numbers << 16) + whole - 1) // whole
    return np.asarray(low | high << 16, np.uint32)
