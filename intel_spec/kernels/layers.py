"""Recognises whole Llama-style layers in a graph, as csrc/extension/ops.hpp draws them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import openvino as ov
from numpy.typing import NDArray

Vector = NDArray[np.float32]
T = TypeVar("T")

PAGED_ATTENTION = "PagedAttentionExtension"


@dataclass(frozen=True)
class Norm:
    weights: Vector
    epsilon: float


@dataclass(frozen=True)
class Projection:
    matmul: ov.Node
    bias: Vector | None

    @property
    def source(self) -> ov.Output:
        return _unview(self.matmul.input_value(0))


@dataclass(frozen=True)
class Layer:
    hidden: ov.Output
    result: ov.Output
    attention: ov.Node
    rope: tuple[ov.Output, ov.Output]  # cosines and sines
    projections: list[Projection]  # query, key, value, output, gate, up, down
    norms: list[Norm | None]  # attention, query, key, MLP


class _MismatchError(Exception):
    pass


def find_layers(model: ov.Model) -> list[Layer]:
    """In order. Whatever differs in any detail is left to the separate kernels."""
    adds = (node for node in model.get_ordered_ops() if node.get_type_name() == "Add")
    return [layer for add in adds if (layer := _optional(_layer, add.output(0)))]


def _layer(result: ov.Output) -> Layer:
    middle, down = _residual(result)
    activated, up_output = _inputs(down.source, "Multiply")
    [gate_output] = _inputs(activated, "Swish", count=1)
    gate, up = _projection(gate_output), _projection(up_output)
    mlp_input, mlp_norm = _norm(gate.source)

    hidden, output = _residual(middle)
    queries, keys, values = _inputs(output.source, PAGED_ATTENTION, count=None)[:3]
    attention = output.source.get_node()
    head_size = int(attention.get_rt_info()["k_head_size"].astype(str))
    query, query_norm, rope = _rotated(queries, head_size)
    key, key_norm, key_rope = _rotated(keys, head_size)
    value = _projection(values)
    attention_input, attention_norm = _norm(query.source)

    _require(mlp_input == middle and up.source == gate.source and attention_input == hidden)
    _require(key.source == value.source == query.source and key_rope == rope)
    _require(_sizes(hidden) == _sizes(result) == (1, len(attention_norm.weights)))
    _require(len(mlp_norm.weights) == len(attention_norm.weights))
    _require(_sizes(gate_output) == _sizes(up_output))
    projections = [query, key, value, output, gate, up, down]
    norms = [attention_norm, query_norm, key_norm, mlp_norm]
    return Layer(hidden, result, attention, rope, projections, norms)


def _residual(output: ov.Output) -> tuple[ov.Output, Projection]:
    hidden, change = _inputs(output, "Add")
    return _unview(hidden), _projection(change)


def _projection(output: ov.Output) -> Projection:
    output, bias = _unview(output), None
    if output.get_node().get_type_name() == "Add":
        output, constant = _inputs(output, "Add")
        bias = _vector(constant, _sizes(output)[-1])
    _inputs(output, "MatMul")
    return Projection(_unview(output).get_node(), bias)


def _norm(output: ov.Output) -> tuple[ov.Output, Norm]:
    """weights * (x * (1 / sqrt(mean(x ** 2) + epsilon)))"""
    weights, scaled = _inputs(output, "Multiply")
    source, inverse = _inputs(scaled, "Multiply")
    one, root = _inputs(inverse, "Divide")
    mean, epsilon = _inputs(_inputs(root, "Sqrt", count=1)[0], "Add")
    squares, axis = _inputs(mean, "ReduceMean")
    base, power = _inputs(squares, "Power")
    _require(base == source and (_scalar(one), _scalar(power), _scalar(axis)) == (1, 2, -1))
    _require(_sizes(inverse) == (*_sizes(source)[:-1], 1))
    return _unview(source), Norm(_vector(weights, _sizes(source)[-1]), _scalar(epsilon))


def _rotated(
    output: ov.Output, size: int
) -> tuple[Projection, Norm | None, tuple[ov.Output, ov.Output]]:
    """x * cos + concat(-x[half:], x[:half]) * sin, where x is a projection, perhaps normalized."""
    straight, crossed = _inputs(output, "Add")
    (heads, cosines), (swapped, sines) = _inputs(straight, "Multiply"), _inputs(crossed, "Multiply")
    negated, low = _inputs(swapped, "Concat")
    high, sign = _inputs(negated, "Multiply")
    _require(_scalar(sign) == -1 and _sizes(swapped) == _sizes(heads) and _sizes(heads)[-1] == size)
    _require(_slice(low, heads) == (0, size // 2) and _slice(high, heads) == (size // 2, size))
    _require(_sizes(cosines) == _sizes(sines) == (*[1] * (len(_sizes(heads)) - 1), size))
    source, norm = _optional(_norm, heads) or (heads, None)
    _require(norm is None or len(norm.weights) == size)
    return _projection(source), norm, (_unview(cosines), _unview(sines))


def _slice(output: ov.Output, source: ov.Output) -> tuple[int, int]:
    """Where a plain slice of the source's last axis starts and stops."""
    sliced, start, stop, step, axis = _inputs(output, "Slice", count=5)
    sizes = _sizes(source)
    _require(sliced == source and _scalar(step) == 1 and _scalar(axis) in (-1, len(sizes)))
    return int(_scalar(start)), int(min(_scalar(stop), sizes[-1]))


def _inputs(output: ov.Output, kind: str, count: int | None = 2) -> list[ov.Output]:
    node = _unview(output).get_node()
    _require(node.get_type_name() == kind and count in (None, node.get_input_size()))
    return list(node.input_values())


def _unview(output: ov.Output) -> ov.Output:
    """Goes back through the nodes that leave every value where it is in memory."""
    node = output.get_node()
    kind = node.get_type_name()
    if kind == "Transpose":
        shape, order = node.get_input_partial_shape(0), _constant(node.input_value(1)).tolist()
        moved = [axis for axis in order if shape[axis] != ov.Dimension(1)]
        is_view = moved == sorted(moved)
    elif kind == "Convert":
        is_view = node.get_input_element_type(0) == output.get_element_type()
    else:
        is_view = kind in ("Reshape", "Squeeze", "Unsqueeze")
    return _unview(node.input_value(0)) if is_view else output


def _sizes(output: ov.Output) -> tuple[int, ...]:
    """Of the axes after the token's."""
    shape = output.get_partial_shape()
    _require(shape.rank.is_static and len(shape) > 1 and all(n.is_static for n in list(shape)[1:]))
    return tuple(size.get_length() for size in list(shape)[1:])


def _constant(output: ov.Output) -> NDArray[np.generic]:
    node = output.get_node()
    if node.get_type_name() == "Convert" and output.get_element_type() == ov.Type.f32:
        return _constant(node.input_value(0))
    _require(node.get_type_name() == "Constant" and output.get_element_type().bitwidth >= 8)
    if output.get_element_type() == ov.Type.bf16:  # which numpy lacks
        return np.asarray((node.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32))
    return np.asarray(node.data)


def _vector(output: ov.Output, size: int) -> Vector:
    values = _constant(output)
    _require(values.size == size and values.shape[-1:] == (size,))
    return values.astype(np.float32).reshape(-1)


def _scalar(output: ov.Output) -> float:
    values = _constant(output)
    _require(values.size == 1)
    return float(values.item())


def _require(condition: bool) -> None:
    if not condition:
        raise _MismatchError


def _optional(match: Callable[[ov.Output], T], output: ov.Output) -> T | None:
    try:
        return match(output)
    except _MismatchError:
        return None
