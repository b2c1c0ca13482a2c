"""Builds the stateful IR of a description, in the forms that OpenVINO's own rewrites look for."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.attention import Context
from intel_spec.models.description import Attention, Block, Description, FeedForward, Linear, Norm
from intel_spec.models.readers.ir import DIRECT_MARK, MODULE_PREFIX
from intel_spec.models.readers.tensors import Floats, Tensor

_TYPES = {"f32": ov.Type.f32, "f16": ov.Type.f16, "bf16": ov.Type.bf16}


def build_graph(description: Description, tensors: Mapping[str, Tensor]) -> ov.Model:
    """Its matrices are the tensors' own memory."""
    builder = _Builder(description, tensors)
    logits = opset.result(builder.logits())
    logits.input_value(0).set_names({"logits"})
    model = ov.Model([logits], builder.context.sinks, builder.context.parameters)
    model.set_rt_info("1", DIRECT_MARK)
    # As optimum-intel sets them. The first keeps a GPU's f16 activations from overflowing.
    model.set_rt_info("8.0", ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
    model.set_rt_info("f16", ["runtime_options", "KV_CACHE_PRECISION"])
    return model


class _Builder:
    """The hidden state is [batch, token, width]."""

    def __init__(self, description: Description, tensors: Mapping[str, Tensor]) -> None:
        self.context, self._description, self._tensors = Context(), description, tensors
        self._matrices: dict[str, ov.Node] = {}
        self._products: dict[str, ov.Node] = {}

    def logits(self) -> ov.Node:
        model = self._description
        hidden = opset.gather(self._matrix(model.embedding), self.context.token_ids, 0)
        hidden = _scaled(_named(hidden, model.embedding.name, "Gather"), model.embedding_scale)
        for number, block in enumerate(model.blocks):
            hidden = self._block(number, block, hidden)
        logits = self._linear(model.head, self._norm(model.final_norm, hidden))
        logits, cap = _scaled(logits, model.logit_scale), model.logit_cap
        return _scaled(opset.tanh(_scaled(logits, 1 / cap)), cap) if cap else logits

    def _block(self, number: int, block: Block, hidden: ov.Node) -> ov.Node:
        mixed = self._attention(number, block.mixer, self._norm(block.before_mixer, hidden))
        hidden = self._add(hidden, self._norm(block.after_mixer, mixed))
        fed = self._feed_forward(block.feed_forward, self._norm(block.before_feed_forward, hidden))
        return self._add(hidden, self._norm(block.after_feed_forward, fed))

    def _add(self, hidden: ov.Node, change: ov.Node) -> ov.Node:
        return opset.add(hidden, _scaled(change, self._description.residual_scale))

    def _attention(self, number: int, mixer: Attention, source: ov.Node) -> ov.Node:
        def heads(linear: Linear, norm: Norm | None) -> ov.Node:  # [batch, head, token, element]
            shape = [0, 0, linear.outputs // mixer.head_size, mixer.head_size]
            split = opset.reshape(self._linear(linear, source), shape, special_zero=True)
            return opset.transpose(self._norm(norm, split), [0, 2, 1, 3])

        queries, keys = heads(mixer.query, mixer.query_norm), heads(mixer.key, mixer.key_norm)
        mixed = self.context.attend(number, mixer, queries, keys, heads(mixer.value, None))
        by_token = opset.transpose(mixed, [0, 2, 1, 3])
        joined = opset.reshape(by_token, [0, 0, mixer.query.outputs], special_zero=True)
        return self._linear(mixer.output, joined)

    def _feed_forward(self, layer: FeedForward, source: ov.Node) -> ov.Node:
        gelu = functools.partial(opset.gelu, approximation_mode="tanh")
        activate = gelu if layer.activation == "gelu" else opset.swish
        inner = activate(self._linear(layer.gate or layer.up, source))
        if layer.gate:
            inner = opset.multiply(inner, self._linear(layer.up, source))
        return self._linear(layer.down, inner)

    def _linear(self, linear: Linear, source: ov.Node) -> ov.Node:
        """The parts of a joined matrix share one product."""
        if not (result := self._products.get(linear.name)):
            result = opset.matmul(source, self._matrix(linear), False, True)
            result = _named(result, linear.name, "MatMul")
            if linear.has_bias:
                bias = self._vector(f"{linear.name}.bias", result)
                result = _named(opset.add(result, bias), linear.name, "Add")
            self._products[linear.name] = result
        part = linear.part
        return opset.slice(result, [part.start], [part.stop], [1], [2]) if part else result

    def _norm(self, norm: Norm | None, source: ov.Node) -> ov.Node:
        if not norm:
            return source
        if norm.is_centred:
            normed = opset.mvn(source, np.array([-1]), True, norm.epsilon, "inside_sqrt")
        else:
            squares = opset.reduce_mean(opset.power(source, np.float32(2)), [-1], keep_dims=True)
            root = opset.sqrt(opset.add(squares, np.float32(norm.epsilon)))
            normed = opset.multiply(source, opset.divide(np.float32(1), root))
        weights = self._vector(f"{norm.name}.weight", source) + np.float32(norm.offset)
        result = _named(opset.multiply(weights, normed), norm.name, "Multiply")
        if not norm.is_centred:
            return result
        return _named(
            opset.add(result, self._vector(f"{norm.name}.bias", source)), norm.name, "Add"
        )

    def _matrix(self, linear: Linear) -> ov.Node:
        name = f"{linear.tied_to or linear.name}.weight"
        if name not in self._matrices:
            tensor = self._tensors[name]
            memory = ov.Tensor(tensor.data, ov.Shape(tensor.shape), _TYPES[tensor.kind])
            node = ov.op.Constant(memory, shared_memory=True)
            node.set_friendly_name(f"self.{name}")
            if tensor.kind != "f32":
                node = opset.convert(node, ov.Type.f32)
                node.get_rt_info()["decompression_0"] = ""  # or a plugin would widen it all at once
            self._matrices[name] = node
        return self._matrices[name]

    def _vector(self, name: str, like: ov.Node) -> Floats:
        rank = len(like.get_output_partial_shape(0))
        return self._tensors[name].floats().reshape(*[1] * (rank - 1), -1)


def _named(node: ov.Node, module: str, kind: str) -> ov.Node:
    node.set_friendly_name(f"{MODULE_PREFIX}{module}/{kind}")
    return node


def _scaled(node: ov.Node, factor: float) -> Any:
    return node if factor == 1 else opset.multiply(node, np.float32(factor))
