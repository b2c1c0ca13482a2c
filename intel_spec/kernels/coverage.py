"""Decides whether the native kernels can make a whole graph bit-exact."""

from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.ops import PAGED_ATTENTION, AttentionShape

# Stock operations that compute each token's row from that row alone, and in one way.
_ROW_WISE = frozenset(
    """Abs Add Broadcast Clamp Concat Constant Convert ConvertLike Cos Divide Erf Exp Gather
    GatherElements Gelu Maximum Minimum Multiply MVN Negative Parameter Power Range ReduceMean Relu
    Reshape Result Select Sigmoid Sin Slice Split Sqrt Squeeze StridedSlice Subtract Swish Tanh Tile
    Transpose Unsqueeze VariadicSplit""".split()  # noqa: SIM905
)
_REPLACED = ("MatMul", PAGED_ATTENTION, "IntelSpecAttention")

_USE_ANOTHER_MODEL = "use a dense model such as Llama, Mistral or Qwen"

# Inputs of OpenVINO's paged attention.
_SCALE, _WINDOW = 9, 10
_UNSUPPORTED_FEATURES = {11: "ALiBi", 20: "attention sinks", 25: "bidirectional tokens"}


def check_operations(model: ov.Model) -> None:
    inexact = {
        node.get_type_name()
        for node in model.get_ops()
        if any(output.get_element_type().is_real() for output in node.outputs())
    }
    uncovered = inexact.difference(_ROW_WISE, _REPLACED)
    if "FakeQuantize" in uncovered:
        raise NotCoveredError(
            "the model has quantized activations (w8a8); export it as int8 or int4"
        )
    if uncovered:
        names = ", ".join(sorted(uncovered))
        raise _other_architecture(f"layers use arithmetic that they lack ({names})")


def is_outer_product(matmul: ov.Node) -> bool:
    """As in RoPE's angles. With nothing to sum, the stock kernel is exact."""
    inner = matmul.get_input_partial_shape(0)[-2 if matmul.get_attributes()["transpose_a"] else -1]
    return bool(inner.is_static and inner.get_length() == 1)


def read_attention(node: ov.Node) -> AttentionShape:
    for index, feature in _UNSUPPORTED_FEATURES.items():
        shape = node.get_input_partial_shape(index)
        if shape.is_dynamic or np.prod(list(shape.to_shape())):
            raise _other_architecture(f"attention uses {feature}")
    sizes = {
        name: int(node.get_rt_info()[name].astype(str))
        for name in ("num_k_heads", "k_head_size", "num_v_heads", "v_head_size")
    }
    kv_heads, head_size = sizes["num_k_heads"], sizes["k_head_size"]
    if (sizes["num_v_heads"], sizes["v_head_size"]) != (kv_heads, head_size):
        raise _other_architecture("keys and values differ in size")
    scale = constant_value(node.input_value(_SCALE))
    width = node.get_input_partial_shape(0)[-1]
    if width.is_dynamic:
        raise _other_architecture("number of heads is not in its graph")
    return AttentionShape(
        width.get_length() // head_size,
        kv_heads,
        head_size,
        window=int(constant_value(node.input_value(_WINDOW)).item()),
        scale=float(scale.item()) if scale.size else head_size**-0.5,
    )


def constant_value(output: ov.Output) -> NDArray[Any]:
    try:
        result = ov.Tensor(output.get_element_type(), output.get_shape())
        ov.Model([output], []).evaluate([result], [])
    except RuntimeError as error:
        raise _other_architecture("attention scale or window varies") from error
    return np.array(result.data)


def _other_architecture(difference: str) -> NotCoveredError:
    return NotCoveredError(f"the model's {difference}; {_USE_ANOTHER_MODEL}")
