"""Reading and compiling an IR, with errors that name the cause."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import openvino as ov

from intel_spec.engines.openvino.embeddings import join_embeddings
from intel_spec.engines.openvino.mending import cap_scores, part_unlike_groups, scale_waves
from intel_spec.engines.openvino.output_head import trim_head
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.models.families import is_recurrent
from intel_spec.models.storage.bundle import ModelFolder


def read_graph(core: ov.Core, graph: Path) -> ov.Model:
    try:
        return core.read_model(graph)
    except RuntimeError as error:
        raise ModelError(
            f"{graph} or its .bin file is damaged ({summarize(error)}). "
            "Export or download the model again."
        ) from error


def read_decoder(
    core: ov.Core, folder: ModelFolder, output_ids: Sequence[int] | None
) -> tuple[ov.Model, int]:
    """The stateful graph, and the vocabulary that it reads."""
    model = read_graph(core, folder.graph)
    if not model.get_sinks() or not any("logits" in port.get_names() for port in model.outputs):
        raise ModelError(
            f"{folder.graph} is not a stateful decoder. Export it with `intel-spec export`, "
            "or with optimum-cli's task text-generation-with-past."
        )
    if folder.is_split:
        join_embeddings(
            model, [read_graph(core, each) for each in folder.embedding_graphs.values()]
        )
    is_plain = all("past_key_values" in v.get_info().variable_id for v in model.get_variables())
    if not (is_plain or is_recurrent(folder.config)):
        raise ModelError(
            f"The {folder.model_type} model in {folder.path} has a recurrent state, which cannot "
            "be rolled back after a wrong guess. Use a decoder with ordinary attention."
        )
    cap_scores(model, folder)
    scale_waves(model, folder)
    vocabulary = model.output("logits").get_partial_shape()[-1].get_length()
    if output_ids:
        trim_head(model, output_ids, folder)
        model.validate_nodes_and_infer_types()
    return model, vocabulary


def compile_model(
    core: ov.Core, model: ov.Model, device: str, ours: Mapping[str, Any], users: Mapping[str, Any]
) -> ov.CompiledModel:
    if device.startswith("GPU"):
        part_unlike_groups(model)
    try:
        return core.compile_model(model, device, {**ours, **users})
    except RuntimeError as error:
        cure = f"Check ov_config={dict(users)}" if users else "Update its driver"
        raise UsageError(
            f"OpenVINO cannot compile the model for {device}: {summarize(error)}. "
            f"{cure}, or choose another device."
        ) from error
