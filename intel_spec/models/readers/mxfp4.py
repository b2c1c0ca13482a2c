"""MXFP4, in which 32 floats of four bits share a power of two."""

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import Bytes, Matrix, WeightFormat
from intel_spec.kernels.weight_types import WeightType

GROUP = 32
_ZERO_POINT = 12  # the kernels look up twice each value, plus this


def format_of(inputs: int) -> WeightFormat:
    return WeightFormat(WeightType.MXFP4, inputs, GROUP)


def factors_of(exponents: Bytes) -> tuple[NDArray[np.float16], NDArray[np.int16]]:
    """Gives the scales and the zero points. Scales below 2^-24 fit no float16, and become zero."""
    with np.errstate(over="ignore"):
        scales = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128).astype(np.float16)
    return scales, np.full(scales.shape, _ZERO_POINT, np.int16)


def matrix_of(nibbles: Bytes, exponents: Bytes) -> Matrix:
    """Both have a row for each of the matrix's."""
    form = format_of(GROUP * exponents.shape[1])
    return Matrix(form, False, nibbles.reshape(-1), *factors_of(exponents))
