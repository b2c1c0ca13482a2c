"""Joins a split IR's embeddings to its language model, and lets an image's take their place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as opset

from intel_spec.decoding.embedded import embeddings_of
from intel_spec.kernels.ops import named_input
from intel_spec.models.readers.ir import MODULE_PREFIX

EMBEDDINGS, _IS_EMBEDDED = "embeddings", "is_embedded"
_LOOKUP = f"{MODULE_PREFIX}model.embed_tokens/Gather"
_INPUTS = "inputs_embeds", "per_layer_inputs"  # in the order of a folder's embedding graphs


def join_embeddings(model: ov.Model, tables: Sequence[ov.Model]) -> None:
    """The model then takes token ids, as one that was never split does."""
    ids = named_input("input_ids", [-1, -1], ov.Type.i64)
    for name, table in zip(_INPUTS, tables, strict=False):
        _redirect(table.input(0).get_target_inputs(), ids.output(0))
        given, found = model.input(name), table.get_results()[0].input_value(0)
        found.get_node().set_friendly_name(_LOOKUP if name == _INPUTS[0] else name)
        _redirect(given.get_target_inputs(), found)
        model.remove_parameter(given.get_node())
    for port in model.inputs:
        if "token_type_ids" in port.get_names():  # which are zero for text
            _redirect(port.get_target_inputs(), opset.multiply(ids, np.int64(0)).output(0))
            model.remove_parameter(port.get_node())
    model.add_parameters([ids])
    model.validate_nodes_and_infer_types()


def accept_embeddings(model: ov.Model) -> None:
    """Adds the inputs that `embedding_inputs` fills."""
    [lookup] = (node for node in model.get_ops() if node.get_friendly_name() == _LOOKUP)
    readers, width = (
        lookup.output(0).get_target_inputs(),
        lookup.get_output_partial_shape(0)[-1].get_length(),
    )
    rows = named_input(EMBEDDINGS, [-1, width], ov.Type.f32)
    chosen = named_input(_IS_EMBEDDED, [-1, 1], ov.Type.boolean)
    flat = opset.select(chosen, rows, opset.reshape(lookup, [-1, width], False))
    _redirect(readers, opset.reshape(flat, opset.shape_of(lookup), False).output(0))
    model.add_parameters([rows, chosen])
    model.validate_nodes_and_infer_types()


def embedding_inputs(ports: Mapping[str, Any], tokens: Sequence[int]) -> dict[str, Any]:
    if EMBEDDINGS not in ports:
        return {}
    given = embeddings_of(tokens) or [None] * len(tokens)
    nothing = np.zeros(ports[EMBEDDINGS].get_partial_shape()[-1].get_length(), np.float32)
    return {
        EMBEDDINGS: np.array([nothing if each is None else each for each in given]),
        _IS_EMBEDDED: np.array([[each is not None] for each in given]),
    }


def _redirect(readers: Any, source: ov.Output) -> None:
    for reader in readers:
        reader.replace_source_output(source)
