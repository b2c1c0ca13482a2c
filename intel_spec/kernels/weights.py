"""Reads NNCF's compressed weights out of a graph, and repacks them without loss."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import Arithmetic, Matrix, WeightFormat, integer_values
from intel_spec.kernels.builds import NotCoveredError

_ALIGNMENT = 64


def read_matrix(matmul: ov.Node) -> Matrix:
    """Matches MatMul(x, transposed((integers - zero points) * scales)), with casts and reshapes."""
    attributes = matmul.get_attributes()
    product = _producer(matmul, 1, skip=("Convert", "Reshape"))
    if product.get_type_name() == "Constant":
        raise NotCoveredError("the model has float weights; export it as int8 or int4")
    unknown = NotCoveredError(
        "the model's weights are not stored as plain INT8 or INT4; "
        "export it from its checkpoint as int8 or int4"
    )
    shape = matmul.get_input_partial_shape(1)
    if attributes["transpose_a"] or not attributes["transpose_b"] or len(shape) != 2:
        raise unknown
    if product.get_type_name() != "Multiply":
        raise unknown
    integers, scales, zero_points = _producer(product, 0), _producer(product, 1), None
    if integers.get_type_name() == "Subtract":
        integers, zero_points = _producer(integers, 0), _producer(integers, 1)
    if any(node.get_type_name() != "Constant" for node in (integers, scales, zero_points) if node):
        raise unknown
    kind = integers.get_element_type()
    if kind not in (ov.Type.u8, ov.Type.i8, ov.Type.u4, ov.Type.i4):
        raise unknown

    rows, inputs = shape.to_shape()
    *per_group, group = integers.shape
    if per_group[0] != rows or scales.get_element_type() != ov.Type.f16:
        raise unknown
    if zero_points and zero_points.get_element_type() != kind:
        raise unknown

    def for_each_group(values: NDArray[Any]) -> NDArray[Any]:
        try:
            return np.broadcast_to(values, (*per_group, 1)).reshape(rows, -1)
        except ValueError:
            raise unknown from None

    offsets = _integer_values(zero_points) if zero_points else np.zeros(1)
    return Matrix(
        WeightFormat.of(kind.bitwidth, inputs, group),
        signed=kind.is_signed(),
        weights=integers.data.reshape(-1).view(np.uint8),
        scales=for_each_group(scales.data),
        zero_points=for_each_group(offsets),
    )


def pack(library: Arithmetic, stacks: Sequence[Sequence[Matrix]]) -> list[NDArray[np.uint8]]:
    """The panels of each stack of matrices. All share one allocation, which gets huge pages."""
    sizes = [[library.packed_bytes(each.format, each.rows) for each in stack] for stack in stacks]
    arena = np.zeros(sum(sum(stack) + _ALIGNMENT for stack in sizes), np.uint8)
    packed, jobs, offset = [], [], 0
    for stack, stack_sizes in zip(stacks, sizes, strict=True):
        offset += -(arena.ctypes.data + offset) % _ALIGNMENT
        packed.append(arena[offset : offset + sum(stack_sizes)])
        for matrix, size in zip(stack, stack_sizes, strict=True):
            jobs.append((matrix, arena[offset : offset + size]))
            offset += size

    def pack_one(job: tuple[Matrix, NDArray[np.uint8]]) -> None:
        matrix, panels = job
        library.pack(matrix, np.arange(matrix.rows, dtype=np.int64), panels)

    with ThreadPoolExecutor() as pool:
        list(pool.map(pack_one, jobs))
    return packed


def _producer(node: ov.Node, index: int, skip: tuple[str, ...] = ("Convert",)) -> ov.Node:
    source = node.input_value(index).get_node()
    return _producer(source, 0, skip) if source.get_type_name() in skip else source


def _integer_values(constant: ov.Node) -> NDArray[np.int16]:
    kind, data = constant.get_element_type(), constant.data.reshape(-1).view(np.uint8)
    return integer_values(data, kind.bitwidth, kind.is_signed(), *constant.shape)
