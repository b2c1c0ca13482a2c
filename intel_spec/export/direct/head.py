"""Builds the IR of a drafting head, in the pieces that backends/openvino/drafting_head.py runs."""

from collections.abc import Mapping

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.attention import Context
from intel_spec.export.direct.graph import Builder, marked
from intel_spec.export.direct.nodes import Nodes, scaled
from intel_spec.kernels.ops import named_input
from intel_spec.models.description import Attention
from intel_spec.models.heads.description import Digest, Follower, Head
from intel_spec.models.readers.tensors import Tensor


def build_head_graph(head: Head, tensors: Mapping[str, Tensor]) -> ov.Model:
    return marked(_HeadBuilder(head, Nodes(tensors)).model())


class _HeadBuilder(Builder):
    """It has no state, since a block must see ahead and a context must only be remembered."""

    def __init__(self, head: Head, nodes: Nodes) -> None:
        super().__init__(head, nodes, context := Context(False, False))
        context.positions.output(0).set_names({"body/positions"})
        self._head, self._inputs = head, {"body/positions": context.positions}
        self._results: list[ov.Node] = []

    def model(self) -> ov.Model:
        head, nodes = self._head, self._nodes
        if not head.embedding.is_borrowed:
            self._output("embed/rows", nodes.embed(head.embedding, self._ids("embed")))
        if head.digest:
            self._digest(head.digest)
        self._body()
        if head.follower:
            self._follow(head.follower)
        if not head.head.is_borrowed:
            self._output(
                "score/logits", nodes.linear(head.head, self._rows("score/normed", head.width))
            )
        return ov.Model(self._results, list(self._inputs.values()))

    def _digest(self, digest: Digest) -> None:
        nodes, states = self._nodes, self._rows("digest/states", self._head.state_width)
        if digest.before:
            parts = opset.split(states, 2, len(digest.before)).outputs()
            copies = (opset.reshape(each, [0, 0, 0], special_zero=True) for each in parts)
            states = opset.concat(list(map(nodes.norm, digest.before, copies)), 2)
        self._output(
            "digest/state", nodes.norm(digest.after, nodes.linear(digest.projection, states))
        )

    def _body(self) -> None:
        head, nodes, source = self._head, self._nodes, None
        hidden = scaled(self._rows("body/embeddings", head.embedding.inputs), head.embedding_scale)
        if joint := head.joint:
            states = self._rows("body/states", head.carried_width)
            normed = nodes.norm(joint.state_norm, states)
            source = opset.concat([nodes.norm(joint.embedding_norm, hidden), normed], 2)
            hidden = normed if joint.keeps_normed else states
            if joint.projection:
                hidden, source = nodes.linear(joint.projection, source), None
        for number, block in enumerate(head.blocks):
            hidden, source = self._block(number, block, hidden, source=source), None
        self._output("body/normed", normed := nodes.norm(head.final_norm, hidden))
        if head.feedback or not head.feeds_normed:
            self._output(
                "body/carried", nodes.linear(head.feedback, normed) if head.feedback else hidden
            )

    def _attend(self, number: int, mixer: Attention, queries: ov.Node, source: ov.Node) -> ov.Node:
        owner, kinds = number if mixer.source is None else mixer.source, ("keys", "values")
        shape = [1, mixer.kv_heads, -1, mixer.head_size]
        cached = [self._input(f"body/{kind}.{owner}", shape) for kind in kinds]
        if self._head.manner == "block":
            is_context = self._input("body/is_context", [1], ov.Type.boolean)
            source = opset.select(is_context, self._rows("body/states", self._head.width), source)
        for n, new in enumerate(() if mixer.sight == "cache" else self._new_keys(mixer, source)):
            self._output(f"body/new_{kinds[n]}.{number}", new)
            cached[n] = opset.concat([cached[n], new], 2)
        owners = np.arange(mixer.kv_heads).repeat(mixer.heads // mixer.kv_heads)
        keys, values = (opset.gather(each, owners, 1) for each in cached)
        mask, scale = self._input(f"body/mask.{number}", [1, 1, -1, -1]), np.float32(mixer.scale)
        return opset.scaled_dot_product_attention(
            queries, keys, values, mask, opset.constant(scale)
        )

    def _follow(self, follower: Follower) -> None:
        nodes, width = self._nodes, self._head.width
        before = nodes.embed(follower.embedding, self._ids("follow"))
        self._output("follow/bias", nodes.linear(follower.bias, before))
        if confidence := follower.confidence:
            features = self._rows("follow/normed", width)
            features = (
                opset.concat([features, before], 2) if confidence.inputs > width else features
            )
            self._output("follow/confidence", nodes.linear(confidence, features))

    def _ids(self, piece: str) -> ov.Node:
        return self._input(f"{piece}/ids", [1, -1], ov.Type.i64)

    def _rows(self, name: str, width: int) -> ov.Node:
        return self._input(name, [1, -1, width])

    def _input(self, name: str, shape: list[int], kind: ov.Type = ov.Type.f32) -> ov.Node:
        if name not in self._inputs:
            self._inputs[name] = named_input(name, shape, kind)
        return self._inputs[name]

    def _output(self, name: str, node: ov.Node) -> None:
        node.output(0).set_names({name})
        self._results.append(opset.result(node))
