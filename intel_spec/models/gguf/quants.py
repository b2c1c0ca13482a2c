"""Takes GGUF's blocks apart into their own codes and scales, without rounding any."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import Bytes, Matrix, WeightFormat
from intel_spec.kernels.fields import FieldMatrix, Fields, planes, trit_lines
from intel_spec.kernels.grids import grid_codes
from intel_spec.kernels.weight_types import WeightType
from intel_spec.models.readers import floats
from intel_spec.models.readers.tensors import AnyMatrix, Floats


@dataclass(frozen=True)
class Quant:
    """One of GGUF's types: its number in a file, its blocks, and how the kernels hold it."""

    number: int
    block: int
    block_bytes: int
    type: WeightType
    split: Callable[[Bytes], Fields] | None = None  # takes [block, byte]

    @property
    def takes_factors(self) -> bool:
        """Tells whether the kernels hold a factor for each row, as a `.scale` tensor gives."""
        return self.type in (WeightType.NVFP4, WeightType.FP8)

    def format(self, inputs: int) -> WeightFormat:
        if self.block == 1:
            return floats.format_of(self.type, inputs)
        return WeightFormat(self.type, inputs, self.block)

    def matrix(self, rows: Bytes, factors: Floats | None = None) -> AnyMatrix:
        form = self.format(rows.shape[1] // self.block_bytes * self.block)
        factors = np.ones(len(rows), np.float32) if factors is None else factors
        if self.block == 1:
            return floats.matrix_of(form, rows, factors)
        blocks = rows.reshape(-1, self.block_bytes)
        if self.split:
            own = factors if self.takes_factors else None
            return FieldMatrix(form, len(rows), self.split(blocks), own)
        scales = _halves(blocks, 0).reshape(len(rows), -1)
        return Matrix(form, True, blocks[:, 2:].ravel(), scales, np.zeros(scales.shape, np.int16))


def _halves(blocks: Bytes, at: int, count: int = 1) -> NDArray[np.float16]:
    return np.ascontiguousarray(blocks[:, at : at + 2 * count]).view(np.float16)


def _bits(data: Bytes, bits: int, apart: int = 1) -> Bytes:
    """Unpacks the bit fields of bytes, where those of one byte are `apart` values apart."""
    if (bits, apart) == (1, 1):
        return np.unpackbits(data, axis=1, bitorder="little")
    word = np.dtype(f"u{min(apart, 8)}")
    mask = np.full(word.itemsize, 2**bits - 1, np.uint8).view(word)[0]
    runs = np.ascontiguousarray(data).view(word).reshape(len(data), -1, apart // word.itemsize)
    values = np.stack([runs >> shift & mask for shift in range(0, 8, bits)], axis=2)
    return values.reshape(len(data), -1).view(np.uint8)


def _plain(bits: int, apart: int, blocks: Bytes) -> Fields:
    return [_halves(blocks, 0), *planes(_bits(blocks[:, 2:], bits, apart), bits)]


def _with_minimum(blocks: Bytes) -> NDArray[np.float16]:
    """The kernels subtract an offset."""
    return np.hstack([_halves(blocks, 0), -_halves(blocks, 2)])


def _five_bits(data: Bytes) -> Fields:
    return [*planes(_bits(data[:, 4:], 4, 16), 4), *planes(_bits(data[:, :4], 1), 1)]


def _q4_1(blocks: Bytes) -> Fields:
    return [_with_minimum(blocks), *planes(_bits(blocks[:, 4:], 4, 16), 4)]


def _q5_0(blocks: Bytes) -> Fields:
    return [_halves(blocks, 0), *_five_bits(blocks[:, 2:])]


def _q5_1(blocks: Bytes) -> Fields:
    return [_with_minimum(blocks), *_five_bits(blocks[:, 4:])]


def _tq1_0(blocks: Bytes) -> Fields:
    """A byte is a fraction, whose digits in base 3 are trits."""
    runs = (blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)
    rests = np.hstack([run * np.uint8(3**digit) for run, count in runs for digit in range(count)])
    return [_halves(blocks, 52), trit_lines((rests > 85).view(np.uint8) + (rests > 170))]


def _tq2_0(blocks: Bytes) -> Fields:
    return [_halves(blocks, 64), *planes(_bits(blocks[:, :64], 2, 32), 2)]


def _q2_k(blocks: Bytes) -> Fields:
    scales, codes = _bits(blocks[:, :16], 4, 16), _bits(blocks[:, 16:80], 2, 32)
    return [_halves(blocks, 80, 2), *planes(scales, 4), *planes(codes, 2)]


def _q3_k(blocks: Bytes) -> Fields:
    scales = _bits(blocks[:, 96:104], 4, 8) | _bits(blocks[:, 104:108], 2, 4) << 4
    low, top = _bits(blocks[:, 32:96], 2, 32), _bits(blocks[:, :32], 1, 32)
    return [_halves(blocks, 108), *planes(scales, 6), *planes(low, 2), *planes(top, 1)]


def _k_header(blocks: Bytes) -> Fields:
    """Twelve bytes hold eight scales and eight offsets of six bits each."""
    first, second, third = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = first & 63, third & 15 | first >> 6 << 4
    offsets = second & 63, third >> 4 | second >> 6 << 4
    return [_halves(blocks, 0, 2), *planes(np.hstack([*scales, *offsets]), 6)]


def _q4_k(blocks: Bytes) -> Fields:
    return [*_k_header(blocks), *planes(_bits(blocks[:, 16:], 4, 32), 4)]


def _q5_k(blocks: Bytes) -> Fields:
    low, top = _bits(blocks[:, 48:], 4, 32), _bits(blocks[:, 16:48], 1, 32)
    return [*_k_header(blocks), *planes(low, 4), *planes(top, 1)]


def _q6_k(blocks: Bytes) -> Fields:
    low, top = _bits(blocks[:, :128], 4, 64), _bits(blocks[:, 128:192], 2, 32)
    scales = blocks[:, 192:208] ^ np.uint8(128)
    return [_halves(blocks, 208), *planes(scales, 8), *planes(low, 4), *planes(top, 2)]


def _vectors(kind: WeightType, low: Bytes, high: NDArray[Any]) -> Bytes:
    """Looks vectors of 8 up by the low byte and the other bits of their indices."""
    vectors = grid_codes(kind).view(np.uint64)[:, 0]
    return vectors.take(low | high.astype(np.uint16) << 8).view(np.uint8)


def _iq1_s(blocks: Bytes) -> Fields:
    words = _halves(blocks, 34, 8).view(np.uint16)
    high = np.stack([words >> shift & 7 for shift in range(0, 12, 3)], axis=2)
    trits = _vectors(WeightType.IQ1_S, blocks[:, 2:34], high.reshape(len(blocks), -1))
    is_negated, sizes = words >> 15 > 0, (words >> 12 & 7).astype(np.uint8)
    trits = np.where(is_negated.repeat(32, axis=1), 2 - trits, trits)
    scales = np.where(is_negated, 7 - sizes, 8 + sizes)
    return [_halves(blocks, 0), *planes(scales, 4), trit_lines(trits)]


def _iq1_m(blocks: Bytes) -> Fields:
    """Each of four words has four scales, and a nibble of the factor."""
    nibbles, words = _bits(blocks[:, 32:48], 4), _halves(blocks, 48, 4).view(np.uint16)
    factors = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1)
    scales = np.stack([words >> shift & 7 for shift in range(0, 12, 3)], axis=2)
    trits = _vectors(WeightType.IQ1_M, blocks[:, :32], nibbles & 7)
    header = [factors[:, None], *planes(scales.reshape(len(blocks), -1), 4)]
    return [*header, trit_lines(trits), *planes(nibbles >> 3, 1)]


def _signs(sevens: NDArray[Any]) -> Fields:
    """Seven signs are stored, and the eighth makes their number even."""
    seven = np.arange(128, dtype=np.uint8)
    eight = seven | (np.unpackbits(seven[:, None], axis=1).sum(axis=1, dtype=np.uint8) & 1) << 7
    return planes(_bits(eight.take(sevens), 1), 1)


def _scales_and_signs(data: Bytes) -> tuple[Fields, Fields]:
    """Each four bytes have the signs of four vectors, and a scale."""
    words = np.ascontiguousarray(data).reshape(len(data), -1).view(np.uint32)
    sevens = np.stack([words >> shift & 127 for shift in range(0, 28, 7)], axis=2)
    return planes(words >> 28, 4), _signs(sevens.reshape(len(data), -1))


def _iq2_xxs(blocks: Bytes) -> Fields:
    parts = blocks[:, 2:].reshape(len(blocks), 8, 2, 4)
    scales, signs = _scales_and_signs(parts[:, :, 1])
    indices = parts[:, :, 0].reshape(len(blocks), -1)
    return [_halves(blocks, 0), *scales, *planes(indices, 8), *signs]


def _iq2_xs(blocks: Bytes) -> Fields:
    low, high = blocks[:, 2:66:2], blocks[:, 3:66:2]
    header = [_halves(blocks, 0), *planes(_bits(blocks[:, 66:], 4), 4)]
    return [*header, *planes(low, 8), *planes(high & 1, 1), *_signs(high >> 1)]


def _iq2_s(blocks: Bytes) -> Fields:
    trits = _vectors(WeightType.IQ2_S, blocks[:, 2:34], _bits(blocks[:, 66:74], 2))
    header = [_halves(blocks, 0), *planes(_bits(blocks[:, 74:], 4), 4)]
    return [*header, trit_lines(trits), *planes(_bits(blocks[:, 34:66], 1), 1)]


def _iq3_xxs(blocks: Bytes) -> Fields:
    scales, signs = _scales_and_signs(blocks[:, 66:])
    return [_halves(blocks, 0), *scales, *planes(blocks[:, 2:66], 8), *signs]


def _iq3_s(blocks: Bytes) -> Fields:
    header = [_halves(blocks, 0), *planes(_bits(blocks[:, 106:], 4), 4)]
    indices = [*planes(blocks[:, 2:66], 8), *planes(_bits(blocks[:, 66:74], 1), 1)]
    return [*header, *indices, *planes(_bits(blocks[:, 74:106], 1), 1)]


def _iq4_xs(blocks: Bytes) -> Fields:
    scales = _bits(blocks[:, 4:8], 4) | _bits(blocks[:, 2:4], 2) << 4
    return [_halves(blocks, 0), *planes(scales, 8), *planes(_bits(blocks[:, 8:], 4, 16), 4)]


def _mxfp4(blocks: Bytes) -> Fields:
    return [blocks[:, :1], *planes(_bits(blocks[:, 1:], 4, 16), 4)]


def _nvfp4(blocks: Bytes) -> Fields:
    """llama.cpp reads a scale without its sign, and one that is not a number as zero."""
    scales = np.where(blocks[:, :4] == 127, 0, blocks[:, :4] & 127)
    return [scales, *planes(_bits(blocks[:, 4:], 4, 8), 4)]


QUANTS = {
    "F32": Quant(0, 1, 4, WeightType.F32),
    "F16": Quant(1, 1, 2, WeightType.F16),
    "BF16": Quant(30, 1, 2, WeightType.BF16),
    "F8_E4M3": Quant(43, 1, 1, WeightType.FP8),
    "Q8_0": Quant(8, 32, 34, WeightType.INT8),
    "Q1_0": Quant(41, 128, 18, WeightType.Q1_0, partial(_plain, 1, 1)),
    "Q2_0": Quant(42, 64, 18, WeightType.Q2_0, partial(_plain, 2, 1)),
    "TQ1_0": Quant(34, 256, 54, WeightType.TQ1_0, _tq1_0),
    "TQ2_0": Quant(35, 256, 66, WeightType.TQ2_0, _tq2_0),
    "Q4_0": Quant(2, 32, 18, WeightType.Q4_0, partial(_plain, 4, 16)),
    "Q4_1": Quant(3, 32, 20, WeightType.Q4_1, _q4_1),
    "Q5_0": Quant(6, 32, 22, WeightType.Q5_0, _q5_0),
    "Q5_1": Quant(7, 32, 24, WeightType.Q5_1, _q5_1),
    "Q2_K": Quant(10, 256, 84, WeightType.Q2_K, _q2_k),
    "Q3_K": Quant(11, 256, 110, WeightType.Q3_K, _q3_k),
    "Q4_K": Quant(12, 256, 144, WeightType.Q4_K, _q4_k),
    "Q5_K": Quant(13, 256, 176, WeightType.Q5_K, _q5_k),
    "Q6_K": Quant(14, 256, 210, WeightType.Q6_K, _q6_k),
    "IQ1_S": Quant(19, 256, 50, WeightType.IQ1_S, _iq1_s),
    "IQ1_M": Quant(29, 256, 56, WeightType.IQ1_M, _iq1_m),
    "IQ2_XXS": Quant(16, 256, 66, WeightType.IQ2_XXS, _iq2_xxs),
    "IQ2_XS": Quant(17, 256, 74, WeightType.IQ2_XS, _iq2_xs),
    "IQ2_S": Quant(22, 256, 82, WeightType.IQ2_S, _iq2_s),
    "IQ3_XXS": Quant(18, 256, 98, WeightType.IQ3_XXS, _iq3_xxs),
    "IQ3_S": Quant(21, 256, 110, WeightType.IQ3_S, _iq3_s),
    "IQ4_NL": Quant(20, 32, 18, WeightType.IQ4_NL, partial(_plain, 4, 16)),
    "IQ4_XS": Quant(23, 256, 136, WeightType.IQ4_XS, _iq4_xs),
    "MXFP4": Quant(39, 32, 17, WeightType.MXFP4, _mxfp4),
    "NVFP4": Quant(40, 64, 36, WeightType.NVFP4, _nvfp4),
}
