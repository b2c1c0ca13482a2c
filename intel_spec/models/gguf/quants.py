"""Takes GGUF's blocks apart into their own integers and scales, without rounding any."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import Bytes, Matrix, WeightFormat
from intel_spec.kernels.weight_types import WeightType
from intel_spec.models.readers import mxfp4

# Of blocks, [block, byte]: the integers, each group's scale, and its zero point or offset.
Parts = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]


@dataclass(frozen=True)
class Quant:
    """One of GGUF's types: how the kernels hold it, and the decoder of its blocks."""

    block_bytes: int
    type: WeightType
    group: int
    split: Callable[[Bytes], Parts]

    def format(self, inputs: int) -> WeightFormat:
        return WeightFormat(self.type, inputs, self.group)

    def matrix(self, rows: Bytes, inputs: int, columns: NDArray[Any] | None = None) -> Matrix:
        """`columns` puts the inputs in another order, which must keep each group together."""
        parts = self.split(rows.reshape(-1, self.block_bytes))
        integers, scales, zero_points = (each.reshape(len(rows), -1) for each in parts)
        if columns is not None:
            groups = columns[:: self.group] // self.group
            integers, scales, zero_points = (
                integers[:, columns],
                scales[:, groups],
                zero_points[:, groups],
            )
        weights: NDArray[Any] = integers.reshape(-1).view(np.uint8)
        if self.type.bits == 4:
            weights = weights[::2] | weights[1::2] << 4
        weights = np.ascontiguousarray(weights)
        return Matrix(self.format(inputs), self.type.bits == 8, weights, scales, zero_points)


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16)


def _fields(data: Bytes, bits: int, apart: int) -> Bytes:
    """Unpacks the bit fields of bytes, where those of one byte are `apart` weights apart."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = data.reshape(len(data), -1, 1, apart)
    return np.asarray((runs >> shifts) & np.uint8(2**bits - 1)).reshape(len(data), -1)


def _around(zero_point: int, integers: NDArray[Any], blocks: Bytes) -> Parts:
    return integers, _half(blocks, 0), np.full((len(blocks), 1), zero_point, np.int16)


def _q8_0(blocks: Bytes) -> Parts:
    return _around(0, blocks[:, 2:], blocks)


def _q4_0(blocks: Bytes) -> Parts:
    return _around(8, _fields(blocks[:, 2:], 4, 16), blocks)


def _q5_0(blocks: Bytes) -> Parts:
    return _around(16, _fields(blocks[:, 6:], 4, 16) | _fields(blocks[:, 2:6], 1, 1) << 4, blocks)


def _k_scales(integers: NDArray[Any], blocks: Bytes) -> Parts:
    """Twelve bytes hold eight scales and eight offsets of six bits each."""
    first, second, third = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([first & 63, third & 15 | first >> 6 << 4]).astype(np.float32)
    offsets = np.hstack([second & 63, third >> 4 | second >> 6 << 4]).astype(np.float32)
    return integers, scales * _half(blocks, 0), offsets * _half(blocks, 2)


def _q4_k(blocks: Bytes) -> Parts:
    return _k_scales(_fields(blocks[:, 16:], 4, 32), blocks)


def _q5_k(blocks: Bytes) -> Parts:
    return _k_scales(_fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, blocks)


def _q6_k(blocks: Bytes) -> Parts:
    integers = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    scales = blocks[:, 192:208].view(np.int8).astype(np.float32) * _half(blocks, 208)
    return integers.view(np.int8) - np.int8(32), scales, np.zeros_like(scales)


def _mxfp4(blocks: Bytes) -> Parts:
    return _fields(blocks[:, 1:], 4, 16), *mxfp4.factors_of(blocks[:, :1])


QUANTS = {
    "Q8_0": Quant(34, WeightType.INT8, 32, _q8_0),
    "Q4_0": Quant(18, WeightType.INT4, 32, _q4_0),
    "Q5_0": Quant(22, WeightType.INT8, 32, _q5_0),  # in Q4_K_M, where 256 does not divide a row
    "Q4_K": Quant(144, WeightType.OFFSET_INT4, 32, _q4_k),
    "Q5_K": Quant(176, WeightType.OFFSET_INT8, 32, _q5_k),
    "Q6_K": Quant(210, WeightType.OFFSET_INT8, 16, _q6_k),
    "MXFP4": Quant(17, WeightType.MXFP4, mxfp4.GROUP, _mxfp4),
}
