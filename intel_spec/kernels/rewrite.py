"""Swaps the native kernels into a graph that has paged attention."""

from collections import defaultdict

import openvino as ov
import openvino.opset15 as opset

from intel_spec.kernels import coverage
from intel_spec.kernels.library import load_library
from intel_spec.kernels.ops import AttentionShape, Ops
from intel_spec.kernels.weights import Matrix, WeightFormat, pack, read_matrix

Stack = dict[ov.Node, Matrix]


def use_native_kernels(model: ov.Model) -> str:
    """Rewrites the model and names the instruction set. NotCoveredError leaves it untouched.

    It is all or nothing, since one stock sum would be enough to lose bit-exactness.
    """
    library = load_library()
    nodes = model.get_ordered_ops()
    stacks = _read_stacks([node for node in nodes if node.get_type_name() == "MatMul"])
    coverage.check_operations(model)
    attentions = {
        node: coverage.read_attention(node)
        for node in nodes
        if node.get_type_name() == coverage.PAGED_ATTENTION
    }

    ops = Ops(library, library.instruction_sets[0])
    packed = pack(library, [list(stack.values()) for stack in stacks])
    for stack, panels in zip(stacks, packed, strict=True):
        linear = ops.linear(next(iter(stack)).input_value(0), list(stack.values()), panels)
        for matmul, output in zip(stack, linear.outputs(), strict=True):
            matmul.output(0).replace(output)

    parents = opset.parameter([-1], ov.Type.i32, name="parents")
    parents.output(0).set_names({"parents"})
    model.add_parameters([parents])
    for node, shape in attentions.items():
        _replace_attention(ops, node, shape, parents.output(0))
    model.validate_nodes_and_infer_types()
    return ops.instruction_set


def _read_stacks(matmuls: list[ov.Node]) -> list[Stack]:
    """Products that share an input, such as q, k and v, become one pass over one stack."""
    stacks: dict[tuple[ov.Output, WeightFormat], Stack] = defaultdict(dict)
    for matmul in matmuls:
        if not coverage.is_outer_product(matmul):
            matrix = read_matrix(matmul)
            stacks[matmul.input_value(0), matrix.format][matmul] = matrix
    return list(stacks.values())


def _replace_attention(ops: Ops, node: ov.Node, shape: AttentionShape, parents: ov.Output) -> None:
    inputs = node.input_values()[:9]
    for cache, page_bytes in zip(inputs[3:5], shape.page_bytes(), strict=True):
        parameter = cache.get_node()
        parameter.set_element_type(ov.Type.u8)
        parameter.set_partial_shape(ov.PartialShape([-1, page_bytes]))
        parameter.validate_and_infer_types()
    node.output(0).replace(ops.attention([*inputs, parents], shape).output(0))
