"""Turns a stateful export into the graph that the paged runner drives."""

from collections.abc import Sequence

import openvino as ov
import openvino.opset15 as opset
from openvino._offline_transformations import paged_attention_transformation

from intel_spec.engines.openvino.embeddings import accept_embeddings
from intel_spec.engines.openvino.graphs import read_decoder
from intel_spec.engines.openvino.output_head import find_head
from intel_spec.engines.openvino.paged.layers import add_taps, exit_after
from intel_spec.errors import ModelError, summarize
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.ops import named_input
from intel_spec.models.families import describe_or_none, is_recurrent
from intel_spec.models.layers.description import Tap
from intel_spec.models.storage.bundle import ModelFolder

TREE_MASK = "qq_bias"


def read_paged_model(
    core: ov.Core,
    folder: ModelFolder,
    output_ids: Sequence[int] | None,
    layers: int | None = None,
    taps: Sequence[Tap] = (),
    masks_trees: bool = False,
) -> tuple[ov.Model, int]:
    """The graph and its vocabulary. It takes `logit_rows`, the tokens for which logits are due."""
    model, vocabulary = read_decoder(core, folder, output_ids)
    _page(model, folder, masks_trees)
    if layers:
        exit_after(model, layers)
    if folder.sees:
        accept_embeddings(model)
    rows = named_input("logit_rows", [-1], ov.Type.i32)
    head = find_head(model, folder)
    if taps:
        add_taps(model, describe_or_none(folder.config), taps, head.input_value(0))
    head.input(0).replace_source_output(opset.gather(head.input_value(0), rows, 0).output(0))
    model.add_parameters([rows])
    model.validate_nodes_and_infer_types()
    return model, vocabulary


def _page(model: ov.Model, folder: ModelFolder, masks_trees: bool) -> None:
    try:
        paged_attention_transformation(model, allow_qq_bias=masks_trees)
        if any(node.get_type_name() == "ReadValue" for node in model.get_ops()):
            raise RuntimeError("some state is left over")
    except RuntimeError as error:
        if is_recurrent(folder.config):
            raise NotCoveredError(f"OpenVINO cannot page it ({summarize(error)})") from error
        raise ModelError(
            f"OpenVINO cannot page the attention of the {folder.model_type} model in {folder.path} "
            f"({summarize(error)}). Use a decoder such as Llama, Qwen or Mistral."
        ) from error
    for port in model.inputs:
        if "position_ids" in port.get_names():  # it inherits the names of a range that it replaces
            port.get_tensor().set_names({"position_ids"})
