"""Finds an OpenVINO graph's output head, and cuts it to some of its tokens."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset15 as opset

from intel_spec.errors import ModelError
from intel_spec.models.storage.bundle import OUTPUT_IDS, ModelFolder

_ARITHMETIC = {"Multiply": opset.multiply, "Subtract": opset.subtract}


def find_head(model: ov.Model, folder: ModelFolder) -> ov.Node:
    return _path_to_head(model, folder)[-1]


def trim_head(model: ov.Model, ids: Sequence[int], folder: ModelFolder) -> None:
    """Builds new weights, because the embeddings may share the old ones."""
    vocabulary = model.output("logits").get_partial_shape()[-1].get_length()
    *after, head = _path_to_head(model, folder)
    weights = head.input_value(1)
    if ids[-1] >= vocabulary or weights.get_shape()[0] != vocabulary:
        raise _untrimmable(folder)
    head.input(1).replace_source_output(_take_rows(weights.get_node(), ids, folder).output(0))
    for node in after:
        for port in node.inputs():
            shape = port.get_partial_shape()
            if shape.is_static and list(shape.to_shape())[-1:] == [vocabulary]:  # a bias
                bias = opset.gather(port.get_source_output(), np.array(ids), -1)
                port.replace_source_output(bias.output(0))


def _path_to_head(model: ov.Model, folder: ModelFolder) -> list[ov.Node]:
    """From the logits back to the last matrix product, through any bias, scale or soft cap."""
    path = [model.output("logits").get_node()]
    while path[-1].get_type_name() != "MatMul":
        varying = [port for port in path[-1].input_values() if port.get_partial_shape().is_dynamic]
        if len(varying) != 1:
            raise ModelError(f"{folder.graph} has no language-model head. Use a causal model.")
        path.append(varying[0].get_node())
    return path


def _take_rows(node: ov.Node, ids: Sequence[int], folder: ModelFolder) -> ov.Node:
    kind = node.get_type_name()
    if kind == "Constant":
        return _take_constant_rows(node, ids)
    source = _take_rows(node.input_value(0).get_node(), ids, folder)
    if kind == "Convert":
        return opset.convert(source, node.get_element_type())
    if kind == "Reshape":
        return opset.reshape(source, [len(ids), *list(node.shape)[1:]], False)
    if kind in _ARITHMETIC:
        return _ARITHMETIC[kind](source, _take_rows(node.input_value(1).get_node(), ids, folder))
    raise _untrimmable(folder)


def _take_constant_rows(constant: ov.Node, ids: Sequence[int]) -> ov.Node:
    shape, kind = list(constant.shape), constant.get_element_type()
    if shape[:1] in ([], [1]):
        return constant
    data = constant.data.reshape(-1).view(np.uint8)
    if np.prod(shape[1:]) * kind.bitwidth % 8 == 0:
        rows = data.reshape(shape[0], -1)[ids]
    else:  # a row of 4-bit values that ends inside a byte
        bits = np.unpackbits(data, count=np.prod(shape) * kind.bitwidth, bitorder="little")
        rows = np.packbits(bits.reshape(shape[0], -1)[ids], bitorder="little")
    tensor = ov.Tensor(kind, [len(ids), *shape[1:]])
    tensor.data.reshape(-1).view(np.uint8)[:] = rows.reshape(-1)
    return ov.op.Constant(tensor)


def _untrimmable(folder: ModelFolder) -> ModelError:
    return ModelError(
        f"The head of {folder.graph} cannot be cut to the tokens in {OUTPUT_IDS}. "
        "Export the draft again without --draft-vocab-size."
    )
