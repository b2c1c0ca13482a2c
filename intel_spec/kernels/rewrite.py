"""Swaps the native kernels into a graph that has paged attention."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import openvino as ov
import openvino.opset15 as opset
from numpy.typing import NDArray

from intel_spec.kernels import coverage
from intel_spec.kernels.layers import PAGED_ATTENTION, Layer, find_layers
from intel_spec.kernels.library import load_library
from intel_spec.kernels.ops import AttentionShape, Ops, named_input
from intel_spec.kernels.weights import Matrix, pack, read_matrix

# A run shares one cache, since every input costs time in each pass. A cache that grows is held
# twice for a moment, so it must stay a small part of the whole.
_LONGEST_RUN = 10

Panels = NDArray[np.uint8]


@dataclass
class Rewrite:
    """What a rewrite leaves, for the runner and for an early exit of the same model."""

    instruction_set: str
    caches: dict[tuple[str, str], AttentionShape] = field(default_factory=dict)  # by input names
    panels: dict[str, NDArray[np.uint8]] = field(default_factory=dict)  # by a stack's first product

    def pack(self, stacks: list[list[ov.Node]], matrices: dict[ov.Node, Matrix]) -> list[Panels]:
        """A stack that begins a known one shares its memory."""
        library, names = load_library(), [stack[0].get_friendly_name() for stack in stacks]
        weights = dict(zip(names, ([matrices[n] for n in stack] for stack in stacks), strict=True))
        new = [name for name in names if name not in self.panels]
        self.panels |= zip(new, pack(library, [weights[name] for name in new]), strict=True)
        return [
            self.panels[name][: sum(library.packed_bytes(*m.format, m.rows) for m in weights[name])]
            for name in names
        ]


def use_native_kernels(model: ov.Model, whole: Rewrite | None = None) -> Rewrite:
    """NotCoveredError leaves the model untouched. `whole` is of the model that it was cut from.

    It is all or nothing, since one stock sum would be enough to lose bit-exactness.
    """
    library = load_library()
    # The architecture first, since no other weight format would cure it.
    shapes = {node: coverage.read_attention(node) for node in _nodes(model, PAGED_ATTENTION)}
    coverage.check_operations(model)
    matrices = read_matrices(model)

    ops = Ops(library, library.instruction_sets[0])
    rewrite = whole or Rewrite(ops.instruction_set)
    parents = named_input("parents", [-1], ov.Type.i32)
    model.add_parameters([parents])

    # Backwards, since a run's input must be replaced after it has been read.
    runs = _join(find_layers(model), shapes)[::-1]
    products = [[each.matmul for layer in run for each in layer.projections] for run in runs]
    for run, nodes, panels in zip(runs, products, rewrite.pack(products, matrices), strict=True):
        first = run[0].attention
        shape = rewrite.caches.setdefault(
            _cache_names(first), replace(shapes[first], layers=len(run))
        )
        stack = [matrices[node] for node in nodes]
        fused = ops.layers(run, _cache_inputs(first, shape, parents), shape, stack, panels)
        run[-1].result.replace(fused.output(0))
    replace_products(model, ops, matrices, rewrite)
    for node in _nodes(model, "MatMul"):
        node.output(0).replace(_outer_product(node))
    for node in _nodes(model, PAGED_ATTENTION):
        rewrite.caches[_cache_names(node)] = shapes[node]
        inputs = [*_cache_inputs(node, shapes[node], parents), *node.input_values()[:3]]
        node.output(0).replace(ops.attention(inputs, shapes[node]).output(0))
    for layer in (layer for run in runs for layer in run[1:]):
        for cache in layer.attention.input_values()[3:5]:
            model.remove_parameter(cache.get_node())
    model.validate_nodes_and_infer_types()
    return rewrite


def read_matrices(model: ov.Model) -> dict[ov.Node, Matrix]:
    matmuls = [node for node in _nodes(model, "MatMul") if not coverage.is_outer_product(node)]
    return {node: read_matrix(node) for node in matmuls}


def _outer_product(matmul: ov.Node) -> ov.Output:
    """As a plain product. For a MatMul, the plugin compiles and keeps code for each pass's size."""
    factors = []
    for factor, flag in zip(matmul.input_values(), ("transpose_a", "transpose_b"), strict=True):
        *leading, rows, columns = range(len(factor.get_partial_shape()))
        is_turned = matmul.get_attributes()[flag]
        factors.append(opset.transpose(factor, [*leading, columns, rows]) if is_turned else factor)
    return opset.multiply(*factors).output(0)


def _cache_names(attention: ov.Node) -> tuple[str, str]:
    return attention.input_value(3).get_any_name(), attention.input_value(4).get_any_name()


def _nodes(model: ov.Model, kind: str) -> list[ov.Node]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() == kind]


def _join(layers: list[Layer], shapes: dict[ov.Node, AttentionShape]) -> list[list[Layer]]:
    """Into runs of layers that follow each other, and attend alike."""
    runs: list[list[Layer]] = []
    for layer in layers:
        before = runs[-1][-1] if runs else None
        if not (
            before
            and (before.result, before.rope) == (layer.hidden, layer.rope)
            and shapes[before.attention] == shapes[layer.attention]
            and len(runs[-1]) < _LONGEST_RUN
        ):
            runs.append([])
        runs[-1].append(layer)
    return runs


def replace_products(
    model: ov.Model, ops: Ops, matrices: dict[ov.Node, Matrix], rewrite: Rewrite
) -> None:
    """Products that share an input, such as q, k and v, become one node."""
    siblings: dict[ov.Output, list[ov.Node]] = defaultdict(list)
    for node in _nodes(model, "MatMul"):
        if node in matrices:
            siblings[node.input_value(0)].append(node)
    stacks = [sorted(nodes, key=ov.Node.get_friendly_name) for nodes in siblings.values()]
    for nodes, panels in zip(stacks, rewrite.pack(stacks, matrices), strict=True):
        linear = ops.linear(nodes[0].input_value(0), [matrices[node] for node in nodes], panels)
        for node, output in zip(nodes, linear.outputs(), strict=True):
            node.output(0).replace(output)


def _cache_inputs(attention: ov.Node, shape: AttentionShape, parents: ov.Node) -> list[ov.Output]:
    inputs = list(attention.input_values()[3:9])
    for cache, page_bytes in zip(inputs[:2], shape.page_bytes(), strict=True):
        parameter = cache.get_node()
        parameter.set_element_type(ov.Type.u8)
        parameter.set_partial_shape(ov.PartialShape([-1, page_bytes]))
        parameter.validate_and_infer_types()
    return [*inputs, parents.output(0)]
