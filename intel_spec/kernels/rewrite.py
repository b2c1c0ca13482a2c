"""Swaps the native kernels into a graph that has paged attention."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import openvino as ov
import openvino.opset15 as opset
from numpy.typing import NDArray

from intel_spec.kernels import coverage
from intel_spec.kernels.arithmetic import Matrix
from intel_spec.kernels.library import load_library
from intel_spec.kernels.ops import PAGED_ATTENTION, AttentionShape, Ops, named_input
from intel_spec.kernels.weights import pack, read_matrix

Panels = NDArray[np.uint8]


@dataclass
class Rewrite:
    """What a rewrite leaves, for the runner and for an early exit of the same model."""

    instruction_set: str
    caches: dict[tuple[str, str], AttentionShape] = field(default_factory=dict)  # by input names
    panels: dict[str, NDArray[np.uint8]] = field(default_factory=dict)  # by a stack's first product

    def pack(self, stacks: list[list[ov.Node]], matrices: dict[ov.Node, Matrix]) -> list[Panels]:
        """An early exit finds its stacks packed already."""
        names = [stack[0].get_friendly_name() for stack in stacks]
        weights = dict(zip(names, ([matrices[n] for n in stack] for stack in stacks), strict=True))
        new = [name for name in names if name not in self.panels]
        self.panels |= zip(new, pack(load_library(), [weights[name] for name in new]), strict=True)
        return [self.panels[name] for name in names]


def use_native_kernels(
    model: ov.Model, instruction_set: str | None = None, whole: Rewrite | None = None
) -> Rewrite:
    """NotCoveredError leaves the model untouched. `whole` is of the model that it was cut from.

    It is all or nothing, since one stock sum would be enough to lose bit-exactness.
    """
    library = load_library()
    # The architecture first, since no other weight format would cure it.
    shapes = {node: coverage.read_attention(node) for node in _nodes(model, PAGED_ATTENTION)}
    coverage.check_operations(model)
    matrices = read_matrices(model)

    ops = Ops(library, instruction_set or library.instruction_sets[0])
    rewrite = whole or Rewrite(ops.instruction_set)
    parents = named_input("parents", [-1], ov.Type.i32)
    model.add_parameters([parents])

    replace_products(model, ops, matrices, rewrite)
    for node in _nodes(model, "MatMul"):
        node.output(0).replace(_outer_product(node))
    for node in _nodes(model, PAGED_ATTENTION):
        rewrite.caches[_cache_names(node)] = shapes[node]
        inputs = [*_cache_inputs(node, shapes[node], parents), *node.input_values()[:3]]
        node.output(0).replace(ops.attention(inputs, shapes[node]).output(0))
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
