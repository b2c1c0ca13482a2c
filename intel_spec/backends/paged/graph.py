"""Turns a stateful export into the graph that the paged runner drives."""

import openvino as ov
import openvino.opset15 as opset
from openvino._offline_transformations import paged_attention_transformation

from intel_spec.bundle import ModelFolder
from intel_spec.errors import ModelError, summarize


def read_paged_model(core: ov.Core, folder: ModelFolder) -> ov.Model:
    """The result takes `logit_rows`, the tokens of a pass for which it computes logits."""
    try:
        model = core.read_model(folder.graph)
    except RuntimeError as error:
        raise ModelError(
            f"{folder.graph} or its .bin file is damaged ({summarize(error)}). "
            "Export or download the model again."
        ) from error
    _page(model, folder)
    rows = opset.parameter([-1], ov.Type.i32, name="logit_rows")
    rows.output(0).set_names({"logit_rows"})
    head = _find_head(model, folder)
    head.input(0).replace_source_output(opset.gather(head.input_value(0), rows, 0).output(0))
    model.add_parameters([rows])
    model.validate_nodes_and_infer_types()
    return model


def _page(model: ov.Model, folder: ModelFolder) -> None:
    if not model.get_sinks():
        raise ModelError(
            f"{folder.graph} is not a stateful decoder. Export it with `intel-spec export`, "
            "or with optimum-cli's task text-generation-with-past."
        )
    problem = None
    try:
        paged_attention_transformation(model)
    except RuntimeError as error:
        problem = f"has attention that OpenVINO cannot page ({summarize(error)})"
    else:
        states = [port.get_any_name() for port in model.inputs]
        if any("state_table" in name for name in states) or any(
            node.get_type_name() == "ReadValue" for node in model.get_ops()
        ):
            problem = "has a recurrent state, which cannot be rolled back after a wrong guess"
    if problem:
        raise ModelError(
            f"The {folder.model_type} model in {folder.path} {problem}. "
            "Use a decoder with ordinary attention, such as Llama, Qwen or Mistral."
        )


def _find_head(model: ov.Model, folder: ModelFolder) -> ov.Node:
    """The last matrix product. A bias, a scale or a soft cap may follow it."""
    node = model.output("logits").get_node()
    while node.get_type_name() != "MatMul":
        varying = [port for port in node.input_values() if port.get_partial_shape().is_dynamic]
        if len(varying) != 1:
            raise ModelError(f"{folder.graph} has no language-model head. Use a causal model.")
        node = varying[0].get_node()
    return node
