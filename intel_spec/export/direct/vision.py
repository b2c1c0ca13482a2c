"""Builds a vision encoder as the graphs into which optimum-intel splits it."""

from collections.abc import Callable, Mapping

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.context import turn
from intel_spec.export.direct.ops import PlainOps
from intel_spec.export.direct.tensors import Tensors
from intel_spec.export.direct.values import Value
from intel_spec.kernels.ops import named_input
from intel_spec.models.families.vision import Vision
from intel_spec.models.layers.weights import Linear
from intel_spec.models.readers.tensors import Tensor
from intel_spec.models.storage.bundle import VISION_GRAPHS


def build_vision(vision: Vision, tensors: Mapping[str, Tensor]) -> dict[str, ov.Model]:
    """Gives each graph by the name of its file."""
    build = _tiled if vision.is_tiled else _whole
    return dict(zip(VISION_GRAPHS, build(vision, Tensors(tensors)), strict=False))


def _tiled(vision: Vision, nodes: Tensors) -> list[ov.Model]:
    (colours, size, _), side, merge = vision.patch, vision.side, vision.merge
    pixels = named_input("pixel_values", [-1, colours, side * size, side * size], ov.Type.f32)
    patches = _regrouped(
        pixels, [colours, side, size, side, size], [0, 2, 4, 1, 3, 5], vision.patches.inputs
    )
    places = nodes.embed(vision.places, opset.constant(np.arange(side**2)))
    hidden = _encode(
        vision, nodes, opset.add(nodes.linear(vision.patches, patches), places), lambda heads: heads
    )
    squares = [side // merge, merge, side // merge, merge, vision.patches.rows]
    merged = _regrouped(hidden, squares, [0, 1, 3, 2, 4, 5], vision.projections[0].inputs)
    return [ov.Model([_project(vision, nodes, merged)], [pixels])]


def _whole(vision: Vision, nodes: Tensors) -> list[ov.Model]:
    """The caller lists the patches square by square, and blends the places' embeddings."""
    width = vision.patches.rows
    pairs = width // vision.heads // 2
    patches = named_input("hidden_states", [-1, vision.patches.inputs], ov.Type.f32)
    places = named_input("input", [4, -1], ov.Type.i64)
    hidden = named_input("hidden_states", [-1, width], ov.Type.f32)
    angles = named_input("rotary_pos_emb", [-1, pairs], ov.Type.f32)
    doubled = opset.concat([angles, angles], -1)
    waves = opset.cos(doubled), opset.sin(doubled)
    encoded = _encode(
        vision, nodes, opset.unsqueeze(hidden, 0), lambda heads: turn(heads, *waves, pairs)
    )
    merged = opset.reshape(encoded, [-1, vision.projections[0].inputs], False)
    return [
        ov.Model([nodes.linear(vision.patches, patches)], [patches]),
        ov.Model([nodes.embed(vision.places, places)], [places]),
        ov.Model([_project(vision, nodes, merged)], [hidden, angles]),
    ]


def _encode(
    vision: Vision, nodes: Tensors, hidden: ov.Node, rotate: Callable[[ov.Node], ov.Node]
) -> ov.Node:
    """The hidden state is [image, patch, width]."""
    width = vision.patches.rows

    def heads(linear: Linear, source: ov.Node) -> ov.Node:
        shape = [0, 0, vision.heads, width // vision.heads]
        return opset.transpose(
            opset.reshape(nodes.linear(linear, source), shape, True), [0, 2, 1, 3]
        )

    for block in vision.blocks:
        normed = nodes.norm(block.before_attention, hidden)
        queries, keys, values = (heads(each, normed) for each in block.attention[:3])
        mixed = opset.scaled_dot_product_attention(rotate(queries), rotate(keys), values)
        joined = opset.reshape(opset.transpose(mixed, [0, 2, 1, 3]), [0, 0, width], True)
        hidden = opset.add(hidden, nodes.linear(block.attention[3], joined))
        assert block.before_feed_forward
        assert block.feed_forward
        normed = nodes.norm(block.before_feed_forward, hidden)
        change = block.feed_forward.forward(PlainOps(nodes), Value(normed, width))
        hidden = opset.add(hidden, change.flat)
    return nodes.norm(vision.final_norm, hidden)


def _project(vision: Vision, nodes: Tensors, merged: ov.Node) -> ov.Node:
    first, *others = vision.projections
    result = nodes.linear(first, merged)
    for linear in others:
        result = nodes.linear(linear, opset.gelu(result, "erf"))
    return result


def _regrouped(source: ov.Node, sizes: list[int], order: list[int], width: int) -> ov.Node:
    parts = opset.transpose(opset.reshape(source, [0, *sizes], True), order)
    return opset.reshape(parts, [0, -1, width], True)
