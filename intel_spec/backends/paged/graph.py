"""Turns a stateful export into the graph that the paged runner drives."""

from collections.abc import Sequence

import openvino as ov
import openvino.opset15 as opset
from openvino._offline_transformations import paged_attention_transformation

from intel_spec.backends.ov_head import find_head, trim_head
from intel_spec.bundle import ModelFolder
from intel_spec.errors import ModelError, summarize


def read_paged_model(
    core: ov.Core, folder: ModelFolder, head_ids: Sequence[int] | None
) -> tuple[ov.Model, int]:
    """The graph and its vocabulary. It takes `logit_rows`, the tokens for which logits are due."""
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
    vocabulary = model.output("logits").get_partial_shape()[-1].get_length()
    head = find_head(model, folder)
    if head_ids:
        trim_head(model, head, head_ids, folder)
    head.input(0).replace_source_output(opset.gather(head.input_value(0), rows, 0).output(0))
    model.add_parameters([rows])
    model.validate_nodes_and_infer_types()
    return model, vocabulary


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
