"""Swaps the native kernels into a graph that has paged attention."""

from collections import defaultdict
from collections.abc import Callable

import openvino as ov
import openvino.opset15 as opset

from intel_spec.kernels import coverage
from intel_spec.kernels.layers import PAGED_ATTENTION, Layer, find_layers
from intel_spec.kernels.library import load_library
from intel_spec.kernels.ops import AttentionShape, Ops
from intel_spec.kernels.weights import Matrix, pack, read_matrix


def use_native_kernels(model: ov.Model) -> str:
    """Rewrites the model and names the instruction set. NotCoveredError leaves it untouched.

    It is all or nothing, since one stock sum would be enough to lose bit-exactness.
    """
    library = load_library()
    matmuls = [node for node in _nodes(model, "MatMul") if not coverage.is_outer_product(node)]
    matrices = {node: read_matrix(node) for node in matmuls}
    coverage.check_operations(model)
    shapes = {node: coverage.read_attention(node) for node in _nodes(model, PAGED_ATTENTION)}

    ops = Ops(library, library.instruction_sets[0])
    parents = opset.parameter([-1], ov.Type.i32, name="parents")
    parents.output(0).set_names({"parents"})
    model.add_parameters([parents])
    caches = {node: [*_cache_inputs(node, shapes[node]), parents.output(0)] for node in shapes}

    # Backwards, since a run's input must be replaced after it has been read.
    runs = _join(find_layers(model), lambda node: (shapes[node], caches[node][2:]))[::-1]
    stacks = [[matrices[p.matmul] for layer in run for p in layer.projections] for run in runs]
    for run, stack, panels in zip(runs, stacks, pack(library, stacks), strict=True):
        cache_inputs = [caches[layer.attention] for layer in run]
        fused = ops.layers(run, cache_inputs, shapes[run[0].attention], stack, panels)
        run[-1].result.replace(fused.output(0))
    _replace_products(model, ops, matrices)
    for node in _nodes(model, PAGED_ATTENTION):
        attention = ops.attention([*caches[node], *node.input_values()[:3]], shapes[node])
        node.output(0).replace(attention.output(0))
    model.validate_nodes_and_infer_types()
    return ops.instruction_set


def _nodes(model: ov.Model, kind: str) -> list[ov.Node]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() == kind]


def _join(layers: list[Layer], attention_kind: Callable[[ov.Node], object]) -> list[list[Layer]]:
    """Into runs of layers that follow each other, and attend alike."""
    runs: list[list[Layer]] = []
    for layer in layers:
        before = runs[-1][-1] if runs else None
        if not (
            before
            and (before.result, before.rope) == (layer.hidden, layer.rope)
            and attention_kind(before.attention) == attention_kind(layer.attention)
        ):
            runs.append([])
        runs[-1].append(layer)
    return runs


def _replace_products(model: ov.Model, ops: Ops, matrices: dict[ov.Node, Matrix]) -> None:
    """Products that share an input, such as q, k and v, become one node."""
    siblings: dict[ov.Output, list[ov.Node]] = defaultdict(list)
    for node in _nodes(model, "MatMul"):
        if node in matrices:
            siblings[node.input_value(0)].append(node)
    stacks = [[matrices[node] for node in nodes] for nodes in siblings.values()]
    for nodes, stack, panels in zip(
        siblings.values(), stacks, pack(ops.library, stacks), strict=True
    ):
        linear = ops.linear(nodes[0].input_value(0), stack, panels)
        for node, output in zip(nodes, linear.outputs(), strict=True):
            node.output(0).replace(output)


def _cache_inputs(attention: ov.Node, shape: AttentionShape) -> list[ov.Output]:
    inputs = list(attention.input_values()[3:9])
    for cache, page_bytes in zip(inputs[:2], shape.page_bytes(), strict=True):
        parameter = cache.get_node()
        parameter.set_element_type(ov.Type.u8)
        parameter.set_partial_shape(ov.PartialShape([-1, page_bytes]))
        parameter.validate_and_infer_types()
    return inputs
