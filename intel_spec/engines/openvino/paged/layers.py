"""Finds the layers of a paged graph, to end it early or to hand their results out."""

from collections.abc import Sequence

import openvino as ov
import openvino.opset15 as opset

from intel_spec.engines.base.engine import check_exit
from intel_spec.errors import UsageError
from intel_spec.kernels.ops import PAGED_ATTENTION
from intel_spec.models.layers.description import Description, Tap

TAP_PREFIX = "tap."
_MIXERS = PAGED_ATTENTION, "PagedCausalConv1D"  # each layer has one


def exit_after(model: ov.Model, layers: int) -> None:
    """Joins the first layers to the model's own norm and head."""
    attentions, outputs = _find_layers(model)
    check_exit(layers, len(attentions))
    last, chosen = outputs.get(len(attentions) - 1), outputs.get(layers - 1)
    if not (last and chosen):
        raise UsageError("This model has no plain stack of layers. Drop assistant_early_exit.")
    for reader in last.output(0).get_target_inputs():
        reader.replace_source_output(chosen.output(0))
    used = {each.get_node() for node in model.get_ops() for each in node.input_values()}
    for parameter in model.get_parameters():
        if parameter not in used:
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()


def add_taps(
    model: ov.Model, description: Description | None, taps: Sequence[Tap], normed: ov.Output
) -> None:
    """Makes each tap an output of the shape [token, element]. Keys need a description."""
    attentions, outputs = _find_layers(model)
    for number, tap in enumerate(taps):
        if tap.block not in outputs:
            raise UsageError(f"This model's graph lacks the layer {tap.block}. Drop its head.")
        _, keys, values, *_ = attentions[tap.block].input_values()
        sources = {"output": outputs[tap.block], "normed": normed, "keys": keys, "values": values}
        width = (
            description.tapped_width([tap])
            if description
            else normed.get_partial_shape()[-1].get_length()
        )
        rows = opset.reshape(sources[tap.part], [-1, width], False)
        rows.output(0).set_names({f"{TAP_PREFIX}{number}"})
        model.add_results([opset.result(rows)])


def _find_layers(model: ov.Model) -> tuple[dict[int, ov.Node], dict[int, ov.Node]]:
    """Gives each layer's attention and its output, by the layer's number."""
    layers: dict[ov.Node, int] = {}  # the last attention before each node that reads tokens
    attentions, outputs = {}, dict[int, ov.Node]()
    for node in model.get_ordered_ops():
        kind, sources = node.get_type_name(), [each.get_node() for each in node.input_values()]
        known = [layers[each] for each in sources if each in layers]
        if kind == "ShapeOf":
            continue
        if known or (kind == "Parameter" and "input_ids" in node.output(0).names):
            layers[node] = max(known, default=-1) + (kind in _MIXERS)
        if kind in _MIXERS:
            attentions[layers[node]] = node
        # Gemma 4 scales the last residual sum by a constant.
        is_scaled = (
            kind == "Multiply"
            and len(known) == 1
            and any(outputs.get(known[0]) == each for each in sources if known[0] in outputs)
        )
        if is_scaled or (kind == "Add" and len(known) == 2 and _is_hidden(node)):
            outputs[layers[node]] = node
    return attentions, outputs


def _is_hidden(node: ov.Node) -> bool:
    """RoPE adds two halves of a head, which have an axis more."""
    return len(node.get_output_partial_shape(0)) <= 3
