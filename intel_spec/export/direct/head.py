"""Builds the IR of a drafting head, in the pieces that engines/openvino/drafting_head.py runs."""

from collections.abc import Mapping

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.context import Context
from intel_spec.export.direct.graph import marked
from intel_spec.export.direct.ops import GraphOps
from intel_spec.export.direct.tensors import Tensors
from intel_spec.export.direct.values import Value
from intel_spec.kernels.ops import named_input
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.weights import Linear
from intel_spec.models.readers.tensors import Tensor

_KINDS = "keys", "values"


def build_head_graph(head: DraftHead, tensors: Mapping[str, Tensor]) -> ov.Model:
    ops = _HeadOps(head, own := Tensors(tensors))
    if not head.embedding.is_borrowed:
        ops.output("embed/rows", own.embed(head.embedding, ops.ids("embed")))
    if head.digest:
        digested = head.digest.forward(ops, ops.rows("digest/states", head.state_width))
        ops.output("digest/state", digested.flat)
    states = ops.rows("body/states", head.carried_width) if head.joint else None
    normed, carried = head.advance(ops, states)
    ops.output("body/normed", normed.flat)
    if carried is not normed:
        ops.output("body/carried", carried.flat)
    if head.follower:
        outputs = head.follower.forward(ops, ops.rows("follow/normed", head.width))
        for name, value in zip(("bias", "confidence"), outputs, strict=False):
            ops.output(f"follow/{name}", value.flat)
    if not head.output.is_borrowed:
        ops.output(
            "score/logits", ops.linear(head.output, ops.rows("score/normed", head.width)).flat
        )
    return marked(ov.Model(ops.results, list(ops.inputs.values())))


class _HeadOps(GraphOps):
    """It has no state, since a block must see ahead and a context must only be remembered."""

    def __init__(self, head: DraftHead, tensors: Tensors) -> None:
        super().__init__(head, tensors, context := Context(False, False))
        context.positions.output(0).set_names({"body/positions"})
        self._head, self.inputs = head, {"body/positions": context.positions}
        self.results: list[ov.Node] = []
        layers = head.attentions.values() if head.manner == "block" else ()
        self._read_context = {each for layer in layers for each in (layer.key, layer.value)}

    def embed(self, table: Linear) -> Value:
        if table == self._head.embedding:  # which may be the target's
            return self.rows("body/embeddings", table.inputs)
        return Value(self._tensors.embed(table, self.ids("follow")), table.inputs)

    def linear(self, matrix: Linear, x: Value) -> Value:
        """The same body makes the keys of a block's context, from the target's states."""
        if matrix in self._read_context:
            is_context = self._input("body/is_context", [1], ov.Type.boolean)
            states = self.rows("body/states", self._head.width)
            x = Value(opset.select(is_context, states.node, x.flat), x.width)
        return super().linear(matrix, x)

    def attend(self, layer: Attention, queries: Value, new: tuple[Value, Value] | None) -> Value:
        number, holder = self._head.numbers[layer], self._head.holder_of(layer)
        shape = [1, layer.kv_heads, -1, layer.head_size]
        cached = [self._input(f"body/{kind}.{holder}", shape) for kind in _KINDS]
        for n, value in enumerate(new or ()):
            heads = value.shaped("heads", layer.head_size).node
            self.output(f"body/new_{_KINDS[n]}.{number}", heads)
            cached[n] = opset.concat([cached[n], heads], 2)
        owners = np.arange(layer.kv_heads).repeat(layer.heads // layer.kv_heads)
        keys, values = (opset.gather(each, owners, 1) for each in cached)
        mask, scale = self._input(f"body/mask.{number}", [1, 1, -1, -1]), np.float32(layer.scale)
        queries = queries.shaped("heads", layer.head_size)
        inputs = queries.node, keys, values, mask, opset.constant(scale)
        return queries.with_node(opset.scaled_dot_product_attention(*inputs))

    def ids(self, piece: str) -> ov.Node:
        return self._input(f"{piece}/ids", [1, -1], ov.Type.i64)

    def rows(self, name: str, width: int) -> Value:
        return Value(self._input(name, [1, -1, width]), width)

    def output(self, name: str, node: ov.Node) -> None:
        node.output(0).set_names({name})
        self.results.append(opset.result(node))

    def _input(self, name: str, shape: list[int], kind: ov.Type = ov.Type.f32) -> ov.Node:
        if name not in self.inputs:
            self.inputs[name] = named_input(name, shape, kind)
        return self.inputs[name]
