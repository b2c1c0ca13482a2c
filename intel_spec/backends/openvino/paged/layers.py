"""Cuts a paged graph after its first layers, and joins them to its own norm and head."""

import openvino as ov

from intel_spec.backends.engine import check_exit
from intel_spec.errors import UsageError
from intel_spec.kernels.ops import PAGED_ATTENTION


def exit_after(model: ov.Model, layers: int) -> None:
    depths: dict[ov.Node, int] = {}  # how many attentions come before each node that reads tokens
    sums: dict[int, ov.Node] = {}  # at each depth, the last residual sum
    for node in model.get_ordered_ops():
        sources = [depths.get(each.get_node()) for each in node.input_values()]
        known = [depth for depth in sources if depth is not None]
        if node.get_type_name() == "ShapeOf":
            continue
        if known or (node.get_type_name() == "Parameter" and "input_ids" in node.output(0).names):
            depths[node] = max(known, default=0) + (node.get_type_name() == PAGED_ATTENTION)
        if node.get_type_name() == "Add" and len(known) == 2 and _is_hidden(node):
            sums[depths[node]] = node
    check_exit(layers, max(depths.values()))
    last, chosen = sums.get(max(depths.values())), sums.get(layers)
    if not (last and chosen):
        raise UsageError("This model has no plain stack of layers. Drop assistant_early_exit.")
    for reader in last.output(0).get_target_inputs():
        reader.replace_source_output(chosen.output(0))
    used = {each.get_node() for node in model.get_ops() for each in node.input_values()}
    for parameter in model.get_parameters():
        if parameter not in used:
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()


def _is_hidden(node: ov.Node) -> bool:
    """RoPE adds two halves of a head, which have an axis more."""
    return len(node.get_output_partial_shape(0)) <= 3
