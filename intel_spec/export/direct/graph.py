"""Builds the stateful IR of a description."""

from collections.abc import Iterable, Mapping

import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.context import Context
from intel_spec.export.direct.ops import GraphOps
from intel_spec.export.direct.tensors import Tensors
from intel_spec.export.direct.values import Value
from intel_spec.models.layers.attention import Rope
from intel_spec.models.layers.description import Description, Tap
from intel_spec.models.readers.ir_graph import DIRECT_MARK
from intel_spec.models.readers.tensors import Tensor


def build_graph(description: Description, tensors: Mapping[str, Tensor], sees: bool) -> ov.Model:
    """Its matrices are the tensors' own memory."""
    has_axes = sees and any(rope.axes for rope in description.parts(Rope))
    block = description.diffusion.block if description.diffusion else 1
    context = Context(description.is_recurrent, has_axes, block)
    results = []
    for name, value in _outputs(description, GraphOps(description, Tensors(tensors), context)):
        results.append(opset.result(value.flat))
        results[-1].input_value(0).set_names({name})
    return marked(ov.Model(results, context.sinks, context.parameters))


def _outputs(description: Description, ops: GraphOps) -> Iterable[tuple[str, Value]]:
    """PIPO's graph is told the token that follows each pair, as in training."""
    if not (pairing := description.pairing):
        return zip(["logits"], description.forward(ops), strict=True)
    logits, states = description.forward(ops, [Tap(len(description.blocks) - 1, "normed")])
    second = pairing.second(ops, states, ops.embed_beside(description.embedding, "next"))
    return zip(["logits", "second_states", "confidence"], [logits, *second], strict=True)


def marked(model: ov.Model) -> ov.Model:
    model.set_rt_info("1", DIRECT_MARK)
    # As optimum-intel sets them. The first keeps a GPU's f16 activations from overflowing.
    model.set_rt_info("8.0", ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
    model.set_rt_info("f16", ["runtime_options", "KV_CACHE_PRECISION"])
    return model
