"""NVFP4, in which 16 floats of four bits share an E4M3 scale, and a matrix has one more factor."""

import numpy as np

from intel_spec.kernels.arithmetic import Bytes, WeightFormat, nibbles_of
from intel_spec.kernels.fields import FieldMatrix, planes
from intel_spec.kernels.weight_types import WeightType

PART, GROUP = 16, 64  # the kernels hold four parts together


def format_of(inputs: int) -> WeightFormat:
    return WeightFormat(WeightType.NVFP4, inputs, GROUP)


def matrix_of(nibbles: Bytes, scales: Bytes, factor: float) -> FieldMatrix:
    """Both have a row for each of the matrix's. The factor multiplies."""
    codes = planes(nibbles_of(nibbles).reshape(-1, GROUP), 4)
    fields, rows = [scales.reshape(-1, GROUP // PART), *codes], len(scales)
    factors = np.full(rows, factor, np.float32)
    return FieldMatrix(format_of(PART * scales.shape[1]), rows, fields, factors)
