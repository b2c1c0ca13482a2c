"""Builds the stateful IR of a description, in the forms that OpenVINO's own rewrites look for."""

from collections.abc import Mapping

import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.attention import Context
from intel_spec.export.direct.experts import mixture
from intel_spec.export.direct.nodes import Nodes, activate, scaled
from intel_spec.export.direct.recurrent import delta_net, short_convolution
from intel_spec.models.description import (
    Attention,
    Block,
    DeltaNet,
    Description,
    Experts,
    LayerInput,
    LayerInputs,
    Linear,
    Mixer,
    Norm,
    Rope,
)
from intel_spec.models.readers.ir_graph import DIRECT_MARK
from intel_spec.models.readers.tensors import Tensor


def build_graph(description: Description, tensors: Mapping[str, Tensor], sees: bool) -> ov.Model:
    """Its matrices are the tensors' own memory."""
    has_axes = sees and any(rope.axes for rope in description.parts(Rope))
    context = Context(description.is_recurrent, has_axes)
    logits = opset.result(_Builder(description, Nodes(tensors), context).logits())
    logits.input_value(0).set_names({"logits"})
    model = ov.Model([logits], context.sinks, context.parameters)
    model.set_rt_info("1", DIRECT_MARK)
    # As optimum-intel sets them. The first keeps a GPU's f16 activations from overflowing.
    model.set_rt_info("8.0", ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
    model.set_rt_info("f16", ["runtime_options", "KV_CACHE_PRECISION"])
    return model


class _Builder:
    """The hidden state is [batch, token, width]."""

    def __init__(self, description: Description, nodes: Nodes, context: Context) -> None:
        self._description, self._nodes, self._context = description, nodes, context
        self._keys_and_values: dict[
            int, tuple[ov.Node, ov.Node]
        ] = {}  # of the new tokens, by block

    def logits(self) -> ov.Node:
        model, nodes = self._description, self._nodes
        hidden = scaled(
            nodes.embed(model.embedding, self._context.token_ids), model.embedding_scale
        )
        inputs = model.layer_inputs and self._layer_inputs(model.layer_inputs, hidden)
        for number, block in enumerate(model.blocks):
            hidden = self._block(number, block, hidden)
            if block.layer_input:
                hidden = self._add_layer_input(
                    block.layer_input, opset.gather(inputs, number, 2), hidden
                )
            if block.scale:
                hidden = opset.multiply(hidden, nodes.vector(block.scale))
        logits = nodes.linear(model.head, nodes.norm(model.final_norm, hidden))
        logits, cap = scaled(logits, model.logit_scale), model.logit_cap
        return scaled(opset.tanh(scaled(logits, 1 / cap)), cap) if cap else logits

    def _block(self, number: int, block: Block, hidden: ov.Node) -> ov.Node:
        nodes, layer = self._nodes, block.feed_forward
        mixed = self._mix(number, block.mixer, nodes.norm(block.before_mixer, hidden))
        hidden = self._add(hidden, block.after_mixer, nodes.linear(block.mixer.output, mixed))
        normed = nodes.norm(block.before_feed_forward, hidden)
        if isinstance(layer, Experts):
            return self._add(
                hidden, block.after_feed_forward, mixture(nodes, layer, hidden, normed)
            )
        return self._add(hidden, block.after_feed_forward, nodes.feed_forward(layer, normed))

    def _add(self, hidden: ov.Node, norm: Norm | None, change: ov.Node) -> ov.Node:
        return opset.add(
            hidden, scaled(self._nodes.norm(norm, change), self._description.residual_scale)
        )

    def _mix(self, number: int, mixer: Mixer, source: ov.Node) -> ov.Node:
        if isinstance(mixer, Attention):
            return self._attention(number, mixer, source)
        if isinstance(mixer, DeltaNet):
            return delta_net(self._nodes, self._context, mixer, source)
        return short_convolution(self._nodes, self._context, mixer, source)

    def _attention(self, number: int, mixer: Attention, source: ov.Node) -> ov.Node:
        """A layer that reads another's keys keeps its own copy, as paged attention needs."""
        nodes, size = self._nodes, mixer.head_size

        def heads(linear: Linear, norm: Norm | None, rope: Rope | None) -> ov.Node:
            shape = [0, 0, linear.outputs // size, size]
            split = opset.reshape(nodes.linear(linear, source), shape, special_zero=True)
            return self._context.rotate(
                opset.transpose(nodes.norm(norm, split), [0, 2, 1, 3]), rope, size
            )

        queries = heads(mixer.query, mixer.query_norm, mixer.rope)
        if mixer.source is None:
            keys = heads(mixer.key, mixer.key_norm, mixer.rope)
            self._keys_and_values[number] = keys, heads(mixer.value, mixer.value_norm, None)
        new = self._keys_and_values[number if mixer.source is None else mixer.source]
        sinks = mixer.sinks and nodes.vector(mixer.sinks, 1, mixer.heads, 1, 1)
        by_token = opset.transpose(self._context.attend(mixer, queries, *new, sinks), [0, 2, 1, 3])
        joined = opset.reshape(by_token, [0, 0, mixer.query.outputs], special_zero=True)
        if mixer.gate:
            return opset.multiply(joined, opset.sigmoid(nodes.linear(mixer.gate, source)))
        return joined

    def _layer_inputs(self, inputs: LayerInputs, hidden: ov.Node) -> ov.Node:
        """Gives [batch, token, block, element]."""
        nodes, size = self._nodes, inputs.norm.size
        projected, found = (
            opset.reshape(each, [0, 0, inputs.projection.rows // size, size], special_zero=True)
            for each in (
                scaled(nodes.linear(inputs.projection, hidden), inputs.projection.inputs**-0.5),
                scaled(nodes.embed(inputs.embedding, self._context.token_ids), size**0.5),
            )
        )
        return scaled(opset.add(nodes.norm(inputs.norm, projected), found), 0.5**0.5)

    def _add_layer_input(self, layer: LayerInput, own: ov.Node, hidden: ov.Node) -> ov.Node:
        inner = activate(layer.activation, self._nodes.linear(layer.gate, hidden), own)
        return self._add(hidden, layer.norm, self._nodes.linear(layer.output, inner))
