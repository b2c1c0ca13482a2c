"""Builds a mixture as products with all experts, which OpenVINO's plugins cut to the chosen."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.attention import shape_from, size_of
from intel_spec.export.direct.nodes import Nodes, activate, named, scaled
from intel_spec.models.description import Experts, Norm
from intel_spec.models.readers.ir import KEPT_SUFFIX


def mixture(nodes: Nodes, layer: Experts, hidden: ov.Node, normed: ov.Node) -> ov.Node:
    count, width = layer.router.rows, layer.router.inputs
    flat = opset.reshape(normed, [-1, width], False)

    def own_input(norm: Norm | None) -> ov.Node:  # [token, width]
        return opset.reshape(nodes.norm(norm, hidden), [-1, width], False) if norm else flat

    scores = scaled(nodes.linear(layer.router, own_input(layer.before_router)), layer.router_scale)
    shares, chosen = opset.topk(
        opset.softmax(scores, 1), layer.chosen, -1, "max", "value", "i64"
    ).outputs()
    if layer.normalizes:
        shares = opset.divide(shares, opset.reduce_sum(shares, [-1], keep_dims=True))
    if layer.scales:
        scales = opset.gather(nodes.vector(layer.scales), chosen, 0)
        shares = opset.multiply(shares, named(scales, layer.scales.name, "Gather" + KEPT_SUFFIX))
    zeros = opset.broadcast(np.float32(0), opset.shape_of(scores))
    by_expert = opset.transpose(opset.scatter_elements_update(zeros, chosen, shares, 1), [1, 0])
    batch = size_of(hidden, 0)
    by_expert = opset.unsqueeze(opset.reshape(by_expert, shape_from(count, batch, -1), False), -1)

    copies = opset.reshape(
        opset.tile(own_input(layer.before), [count, 1]), [count, -1, width], False
    )
    results = opset.reshape(_each(nodes, layer, copies), shape_from(count, batch, -1, width), False)
    total = nodes.norm(
        layer.after, opset.reduce_sum(opset.multiply(results, by_expert), [0], False)
    )
    if not layer.shared:
        return total
    shared = nodes.feed_forward(layer.shared, normed)
    if layer.shared_gate:
        shared = opset.multiply(opset.sigmoid(nodes.linear(layer.shared_gate, normed)), shared)
    return opset.add(total, nodes.norm(layer.after_shared, shared))


def _each(nodes: Nodes, layer: Experts, copies: ov.Node) -> ov.Node:
    if not (joined := layer.alternating):
        return nodes.feed_forward(layer.each, copies)
    both = nodes.linear(joined, copies)
    gates, ups = (opset.slice(both, [first], [joined.rows], [2], [2]) for first in (0, 1))
    return nodes.linear(layer.each.down, activate(layer.each.activation, gates, ups))
