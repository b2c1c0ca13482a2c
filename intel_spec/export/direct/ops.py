"""The operations of a forward pass as nodes, in the forms that OpenVINO's own rewrites look for."""

from typing import Literal, assert_never

import numpy as np
import openvino as ov
import openvino.opset13 as opset
from openvino.utils.node_factory import NodeFactory

from intel_spec.export.direct.context import Context, shape_from, size_of
from intel_spec.export.direct.delta_rule import delta_rule, scan
from intel_spec.export.direct.qwen4 import chosen_tokens, ngram_rows
from intel_spec.export.direct.tensors import Tensors, named
from intel_spec.export.direct.values import Value
from intel_spec.kernels.ops import named_input
from intel_spec.models.layers.attention import Attention, Sharpening
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.delta_net import DeltaNet
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Activation, Experts, Limited
from intel_spec.models.layers.indexed_attention import IndexedAttention
from intel_spec.models.layers.mamba import Mamba
from intel_spec.models.layers.ngrams import NgramTable
from intel_spec.models.layers.ops import Ops
from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers.ir import KEPT_SUFFIX

_END = 2**63 - 1


class PlainOps(Ops[Value]):
    """The operations that need no state, which are all that a vision encoder has."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def linear(self, matrix: Linear, x: Value) -> Value:
        if x.form == "rows" and x.size == x.width:  # as a router's input is
            product = self._tensors.linear(matrix, x.node)
            return Value(product, matrix.outputs, "rows", matrix.outputs, x.origin)
        return Value(self._tensors.linear(matrix, x.flat), matrix.outputs)

    def linear_by_head(self, stack: Linear, x: Value) -> Value:
        if not stack.stack:
            product = self._tensors.linear(stack, x.shaped("split", stack.inputs).node)
            return Value(product, x.width // stack.inputs * stack.rows, "split", stack.rows)
        rows = opset.reshape(x.flat, [-1, *stack.stack, stack.inputs], False)
        products = self._tensors.linear(stack, opset.transpose(rows, [1, 0, 2]))
        width = stack.stack[0] * stack.rows
        shape = shape_from(size_of(x.flat, 0), -1, width)
        return Value(opset.reshape(opset.transpose(products, [1, 0, 2]), shape, False), width)

    def norm(self, norm: Norm, x: Value) -> Value:
        if norm.size != x.size:
            x = x.shaped("flat") if norm.size == x.width else x.shaped("split", norm.size)
        return x.with_node(self._tensors.norm(norm, x.node))

    def activate(self, kind: Activation, gates: Value, ups: Value | None) -> Value:
        node = gates.like(ups or gates)
        match kind:
            case Limited(slope, limit):
                assert ups
                raised = opset.add(opset.clamp(ups.node, -limit, limit), np.float32(1))
                held = opset.minimum(node, np.float32(limit))
                gated = opset.swish(held, opset.constant(np.float32(slope)))
                return ups.with_node(opset.multiply(raised, gated))
            case "silu":  # the opset's own function adds a slope, and experts would not fuse
                node = NodeFactory("opset13").create("Swish", [node])
            case "gelu":
                node = opset.gelu(node, approximation_mode="tanh")
            case "squared relu":
                node = opset.multiply(node, opset.relu(node))
            case _:
                assert_never(kind)
        return ups.with_node(opset.multiply(node, ups.node)) if ups else gates.with_node(node)

    def gate(self, x: Value, gates: Value) -> Value:
        if gates.width in (1, x.width):
            return Value(opset.multiply(x.flat, opset.sigmoid(gates.flat)), x.width)
        x = x.shaped("split", x.width // gates.width)
        return x.with_node(opset.multiply(x.node, opset.unsqueeze(opset.sigmoid(gates.flat), -1)))

    def add(self, x: Value, y: Value, factor: float = 1.0) -> Value:
        return x.with_node(opset.add(x.node, self.scale(y, factor).like(x)))

    def multiply(self, x: Value, y: Value) -> Value:
        return Value(opset.multiply(y.flat, x.flat), x.width)

    def agree(self, x: Value, y: Value, heads: int) -> Value:
        products = self.multiply(x, y).shaped("split", size := x.width // heads).node
        scores = opset.multiply(opset.reduce_sum(products, [3]), np.float32(size**-0.5))
        return Value(opset.multiply(opset.sqrt(opset.abs(scores)), opset.sign(scores)), heads)

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else x.with_node(opset.multiply(x.node, np.float32(factor)))

    def weigh(self, x: Value, factors: Vector) -> Value:
        if (count := factors.shape[0]) == 1:
            return x.with_node(opset.multiply(x.node, self._tensors.vector(factors)))
        x = x.shaped("split", x.width // count)
        return x.with_node(opset.multiply(x.node, self._tensors.vector(factors, count, 1)))

    def cap(self, x: Value, limit: float) -> Value:
        return self.scale(x.with_node(opset.tanh(self.scale(x, 1 / limit).node)), limit)

    def slice(self, x: Value, start: int, width: int, heads: int = 1) -> Value:
        if width == x.width:
            return x
        if heads > 1:
            split = x.shaped("split", x.width // heads).node
            part = opset.slice(split, [start], [start + width], [1], [3])
            return Value(part, heads * width, "split", width)
        if (x.form, x.size) == ("split", width) and not start % width:
            return Value(opset.gather(x.node, start // width, 2), width)
        return Value(opset.slice(x.flat, [start], [start + width], [1], [2]), width)

    def join(self, first: Value, second: Value, heads: int = 1) -> Value:
        width = first.width + second.width
        if heads == 1:
            return Value(opset.concat([first.flat, second.flat], 2), width)
        parts = [each.shaped("split", each.width // heads).node for each in (first, second)]
        return Value(opset.concat(parts, 3), width, "split", width // heads)


class GraphOps(PlainOps):
    """Builds a stateful decoder."""

    def __init__(self, description: Description, tensors: Tensors, context: Context) -> None:
        super().__init__(tensors)
        self._description, self._context = description, context
        self._new: dict[int, tuple[Value, Value]] = {}  # by block
        self._halves: dict[Linear | None, tuple[Linear, int]] = {}  # of stacks whose rows alternate

    def embed(self, table: Linear) -> Value:
        return Value(self._tensors.embed(table, self._context.token_ids), table.inputs)

    def embed_beside(self, table: Linear, token: Literal["second", "next"]) -> Value:
        self._context.parameters.append(ids := named_input(f"{token}_ids", [-1, -1], ov.Type.i64))
        return Value(self._tensors.rows(table, ids), table.inputs)

    def embed_ngrams(self, table: NgramTable) -> Value:
        rows = ngram_rows(table, self._context, self._description.vocabulary)
        return Value(self._tensors.embed(table.rows, rows), table.width, "split", table.rows.inputs)

    def linear(self, matrix: Linear, x: Value) -> Value:
        if matrix not in self._halves:
            return super().linear(matrix, x)
        joined, half = self._halves[matrix]
        both = super().linear(joined, x).node
        return Value(opset.slice(both, [half], [joined.rows], [2], [2]), matrix.rows)

    def rotate(self, layer: Attention, heads: Value) -> Value:
        heads = heads.shaped("heads", layer.head_size)
        return heads.with_node(self._context.rotate(heads.node, layer.rope, layer.head_size))

    def sharpen(self, sharpening: Sharpening, queries: Value) -> Value:
        periods = opset.divide(self._context.positions, np.int64(sharpening.period))
        growth = opset.log(opset.add(opset.convert(periods, ov.Type.f32), np.float32(1)))
        factors = opset.add(opset.multiply(growth, np.float32(sharpening.rate)), np.float32(1))
        return Value(opset.multiply(queries.flat, opset.unsqueeze(factors, -1)), queries.width)

    def attend(self, layer: Attention, queries: Value, new: tuple[Value, Value] | None) -> Value:
        """A layer that reads another's keys keeps its own copy, as paged attention needs."""
        holder = self._description.holder_of(layer)
        keys, values = self._new[holder] = new or self._new[holder]
        heads = [each.shaped("heads", layer.head_size) for each in (queries, keys, values)]
        sinks = layer.sinks and self._tensors.vector(layer.sinks, 1, layer.heads, 1, 1)
        return heads[0].with_node(self._context.attend(layer, [h.node for h in heads], sinks))

    def attend_by_index(
        self,
        layer: IndexedAttention,
        queries: Value,
        new: tuple[Value, Value],
        index: tuple[Value, Value],
    ) -> Value:
        context, size = self._context, layer.indexer.head_size
        turned = (
            context.rotate(each.shaped("heads", size).node, layer.rope, size, lag)
            for each, lag in zip(index, (0, layer.indexer.group - 1), strict=True)
        )
        chosen = chosen_tokens(layer.indexer, context, *turned)
        heads = [each.shaped("heads", layer.head_size) for each in (queries, *new)]
        return heads[0].with_node(context.attend(layer, [h.node for h in heads], None, chosen))

    def convolve(self, layer: Convolution, x: Value) -> Value:
        past, keep = self._context.state("conv", layer.channels, layer.taps)
        whole = opset.concat([past, x.shaped("channels").node], -1)
        keep(opset.slice(whole, [-layer.taps], [_END], [1], [2]))
        weights = self._tensors.vector(layer.weights, layer.channels, 1, 1, -1)
        result = opset.group_convolution(whole, weights, [1], [0], [0], [layer.dilation])
        named(result, layer.weights.name, "GroupConvolution" + KEPT_SUFFIX)
        if layer.bias:
            result = opset.add(result, self._tensors.vector(layer.bias, 1, layer.channels, 1))
        first = opset.multiply(size_of(x.flat, 1), np.int64(-1))
        return Value(opset.slice(result, first, [_END], [1], [2]), x.width, "channels")

    def delta_rule(self, layer: DeltaNet, joined: Value, times: Value, strengths: Value) -> Value:
        """It gives a row for each head of each token, since the rewrite for pages regroups them."""
        given = joined.flat, times.flat, strengths.flat
        mixed = delta_rule(layer, self._tensors, self._context, *given)
        rows = opset.reshape(opset.transpose(mixed, [0, 2, 1, 3]), [-1, layer.value_size], False)
        return Value(rows, layer.gate.outputs, "rows", layer.value_size, times.flat)

    def scan(self, layer: Mamba, joined: Value, times: Value) -> Value:
        mixed = scan(layer, self._tensors, self._context, joined.flat, times.flat)
        return Value(mixed, layer.gate.outputs, "heads", layer.value_size)

    def experts(self, layer: Experts, asked: Value, given: Value) -> Value:
        """It multiplies by all experts, and the plugins cut that to the chosen."""
        count, width, batch = layer.router.rows, given.width, size_of(given.flat, 0)
        by_expert = opset.reshape(self._shares(layer, asked), shape_from(count, batch, -1), False)
        copies = opset.tile(given.shaped("rows", width).node, [count, 1])
        if joined := layer.alternating:
            self._halves |= {layer.each.gate: (joined, 0), layer.each.up: (joined, 1)}
        each = Value(opset.reshape(copies, [count, -1, width], False), width)
        results = layer.each.forward(self, each).node
        results = opset.reshape(results, shape_from(count, batch, -1, width), False)
        weighed = opset.multiply(results, opset.unsqueeze(by_expert, -1))
        return Value(opset.reduce_sum(weighed, [0], False), width)

    def _shares(self, layer: Experts, asked: Value) -> ov.Node:
        """Gives [expert, token]."""
        scores = self.linear(layer.router, asked.shaped("rows", asked.width))
        scores = self.scale(scores, layer.router_scale).node
        ranks = all_shares = (
            opset.sigmoid(scores) if layer.has_sigmoid else opset.softmax(scores, 1)
        )
        if layer.preferences:
            ranks = opset.add(ranks, self._tensors.vector(layer.preferences))
        shares, chosen = opset.topk(ranks, layer.chosen, -1, "max", "value", "i64").outputs()
        if layer.preferences:
            shares = opset.gather_elements(all_shares, chosen, 1)
        if layer.normalizes:
            shares = opset.divide(shares, opset.reduce_sum(shares, [-1], keep_dims=True))
        if layer.scales:
            scales = opset.gather(self._tensors.vector(layer.scales), chosen, 0)
            named(scales, layer.scales.name, "Gather" + KEPT_SUFFIX)
            shares = opset.multiply(shares, scales)
        zeros = opset.broadcast(np.float32(0), opset.shape_of(scores))
        return opset.transpose(opset.scatter_elements_update(zeros, chosen, shares, 1), [1, 0])
