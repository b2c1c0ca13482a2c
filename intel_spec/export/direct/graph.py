"""Builds the stateful IR of a description."""

from collections.abc import Mapping

import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.context import Context
from intel_spec.export.direct.ops import GraphOps
from intel_spec.export.direct.tensors import Tensors
from intel_spec.models.layers.attention import Rope
from intel_spec.models.layers.description import Description
from intel_spec.models.readers.ir_graph import DIRECT_MARK
from intel_spec.models.readers.tensors import Tensor


def build_graph(description: Description, tensors: Mapping[str, Tensor], sees: bool) -> ov.Model:
    """Its matrices are the tensors' own memory."""
    has_axes = sees and any(rope.axes for rope in description.parts(Rope))
    context = Context(description.is_recurrent, has_axes)
    [logits] = description.forward(GraphOps(description, Tensors(tensors), context))
    result = opset.result(logits.flat)
    result.input_value(0).set_names({"logits"})
    return marked(ov.Model([result], context.sinks, context.parameters))


def marked(model: ov.Model) -> ov.Model:
    model.set_rt_info("1", DIRECT_MARK)
    # As optimum-intel sets them. The first keeps a GPU's f16 activations from overflowing.
    model.set_rt_info("8.0", ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
    model.set_rt_info("f16", ["runtime_options", "KV_CACHE_PRECISION"])
    return model
