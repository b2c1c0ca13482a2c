"""Has NNCF round each matrix a few rows at a time, and keeps the results in a file.

On its own, NNCF compiles a graph for each matrix, widens the whole matrix into fresh memory, and
holds every result. Rows are rounded independently, so the integers are the same.
"""

import contextlib
import ctypes
import dataclasses
import functools
import math
import platform
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import openvino as ov
from nncf.openvino.optimized_functions.models import OV_MODEL_CACHE
from nncf.quantization.algorithms.weight_compression import openvino_backend
from nncf.tensor import Tensor, TensorBackend

from intel_spec.environment import cache_root
from intel_spec.kernels.arithmetic import Bytes, integer_values

_PIECE_WEIGHTS = 1 << 20  # which the processor's caches hold as floats
_ROW_STEP = 16  # so that a piece of nibbles is whole bytes


@contextlib.contextmanager
def rounding_in_pieces(model: ov.Model) -> Iterator[None]:
    """Compress and save the model inside this block, since its new weights end with it."""
    constants = (op for op in model.get_ops() if op.get_type_name() == "Constant")
    most_bytes = sum(math.prod(each.get_output_shape(0)) for each in constants)
    cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_root()) as spill:
        spill.truncate(most_bytes)
        whole, mapped = openvino_backend.compress_weight, np.memmap(spill, np.uint8, "r+")
        spill.seek(0)
        openvino_backend.compress_weight = functools.partial(_round, whole, spill, mapped)
        try:
            yield
        finally:
            openvino_backend.compress_weight = whole


def _round(
    whole: Callable[..., Any],
    spill: IO[bytes],
    mapped: Bytes,
    weight: Tensor,
    axes: Any,
    config: Any,
    precomputed: Any,
) -> Any:
    *leading, inputs = weight.shape  # a stack has one for its experts
    rows = math.prod(leading)
    step = max(1, _PIECE_WEIGHTS // inputs // _ROW_STEP) * _ROW_STEP
    if precomputed or not leading or tuple(axes) != (len(leading),) or rows < 2 * step:
        return whole(weight, axes, config, precomputed)
    OV_MODEL_CACHE.enable()  # all but the last piece have one shape
    start, scales, zero_points = spill.tell(), [], []
    # The last piece takes the rest too, since NNCF rounds a small one with other code.
    for piece in np.split(
        weight.data.data.reshape(rows, inputs), range(step, rows - step + 1, step)
    ):
        source = ov.Tensor(piece, ov.Shape(piece.shape), weight.data.element_type)
        part = whole(Tensor(source), (1,), config, None)
        spill.write(_array(part.tensor).data)
        scales.append(_array(part.scale).copy())
        if part.zero_point is not None:
            zero_points.append(_zero_points(part.zero_point))
    spill.flush()
    _trim_heap()
    shape = ov.Shape([*leading, *part.tensor.shape[1:]])
    kind = part.tensor.as_openvino_tensor().data.element_type
    return dataclasses.replace(
        part,
        tensor=Tensor(ov.Tensor(mapped[start : spill.tell()], shape, kind)),
        scale=_joined(scales, leading),
        zero_point=_joined(zero_points, leading) if zero_points else None,
    )


def _joined(parts: list[Any], leading: list[int]) -> Tensor:
    return Tensor(np.concatenate(parts).reshape(*leading, *parts[0].shape[1:]))


def _trim_heap() -> None:
    """glibc does not reuse the holes that aligned buffers leave, and they add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _array(tensor: Tensor) -> Any:
    """Nibbles stay packed."""
    return tensor.data.data if tensor.backend == TensorBackend.ov else tensor.data


def _zero_points(tensor: Tensor) -> Any:
    """NNCF's own unpacking would compile a graph each time."""
    if tensor.backend != TensorBackend.ov:
        return tensor.data.copy()
    data = _array(tensor).view(np.uint8).ravel()
    return integer_values(data, tensor.data.element_type.bitwidth, False, *tensor.shape)
