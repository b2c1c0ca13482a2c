"""MXFP4, in which 32 floats of four bits share a power of two."""

from intel_spec.kernels.arithmetic import Bytes, WeightFormat, nibbles_of
from intel_spec.kernels.fields import FieldMatrix, planes
from intel_spec.kernels.weight_types import WeightType

GROUP = 32


def format_of(inputs: int) -> WeightFormat:
    return WeightFormat(WeightType.MXFP4, inputs, GROUP)


def matrix_of(nibbles: Bytes, exponents: Bytes) -> FieldMatrix:
    """Both have a row for each of the matrix's."""
    fields = [exponents.reshape(-1, 1), *planes(nibbles_of(nibbles).reshape(-1, GROUP), 4)]
    return FieldMatrix(format_of(GROUP * exponents.shape[1]), len(exponents), fields)
