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
    FeedForward,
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
    logits = opset.result(Builder(description, Nodes(tensors), context).logits())
    logits.input_value(0).set_names({"logits"})
    return marked(ov.Model([logits], context.sinks, context.parameters))


def marked(model: ov.Model) -> ov.Model:
    model.set_rt_info("1", DIRECT_MARK)
    # As optimum-intel sets them. The first keeps a GPU's f16 activations from overflowing.
    model.set_rt_info("8.0", ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
    model.set_rt_info("f16", ["runtime_options", "KV_CACHE_PRECISION"])
    return model


class Builder:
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
            hidden = self._block(number, block, hidden, inputs)
        logits = nodes.linear(model.head, nodes.norm(model.final_norm, hidden))
        logits, cap = scaled(logits, model.logit_scale), model.logit_cap
        return scaled(opset.tanh(scaled(logits, 1 / cap)), cap) if cap else logits

    def _block(
        self,
        number: int,
        block: Block,
        hidden: ov.Node,
        inputs: ov.Node | None = None,
        source: ov.Node | None = None,
    ) -> ov.Node:
        """`inputs` are the layers' own embeddings. `source` stands in for the mixer's input."""
        nodes, layer = self._nodes, block.feed_forward
        mixed = self._mix(number, block.mixer, source or nodes.norm(block.before_mixer, hidden))
        hidden = self._add(hidden, block.after_mixer, nodes.linear(block.mixer.output, mixed))
        normed = nodes.norm(block.before_feed_forward, hidden)
        change = (
            nodes.feed_forward(layer, normed)
            if isinstance(layer, FeedForward)
            else mixture(nodes, layer, hidden, normed)
        )
        hidden = self._add(hidden, block.after_feed_forward, change)
        if block.layer_input:
            hidden = self._add_layer_input(
                block.layer_input, opset.gather(inputs, number, 2), hidden
            )
        return opset.multiply(hidden, nodes.vector(block.scale)) if block.scale else hidden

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

    def _heads(
        self, mixer: Attention, linear: Linear, norm: Norm | None, source: ov.Node
    ) -> ov.Node:
        """Gives [batch, head, token, element]."""
        shape = [0, 0, linear.outputs // mixer.head_size, mixer.head_size]
        split = opset.reshape(self._nodes.linear(linear, source), shape, special_zero=True)
        return opset.transpose(self._nodes.norm(norm, split), [0, 2, 1, 3])

    def _new_keys(self, mixer: Attention, source: ov.Node) -> tuple[ov.Node, ov.Node]:
        keys = self._heads(mixer, mixer.key, mixer.key_norm, source)
        values = self._heads(mixer, mixer.value, mixer.value_norm, source)
        return self._context.rotate(keys, mixer.rope, mixer.head_size), values

    def _attend(self, number: int, mixer: Attention, queries: ov.Node, source: ov.Node) -> ov.Node:
        """A layer that reads another's keys keeps its own copy, as paged attention needs."""
        if mixer.source is None:
            self._keys_and_values[number] = self._new_keys(mixer, source)
        new = self._keys_and_values[number if mixer.source is None else mixer.source]
        sinks = mixer.sinks and self._nodes.vector(mixer.sinks, 1, mixer.heads, 1, 1)
        return self._context.attend(mixer, queries, *new, sinks)

    def _attention(self, number: int, mixer: Attention, source: ov.Node) -> ov.Node:
        nodes, queries = self._nodes, self._heads(mixer, mixer.query, mixer.query_norm, source)
        queries = self._context.rotate(queries, mixer.rope, mixer.head_size)
        by_token = opset.transpose(self._attend(number, mixer, queries, source), [0, 2, 1, 3])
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
