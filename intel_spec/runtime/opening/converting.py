"""Gives a route the folder that its engines can load. Only this file calls the exporter."""

import logging
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.hardware.profiles import OPENVINO
from intel_spec.models.families.vision import Vision
from intel_spec.models.head_folders import BuiltInFolder, find_built_in
from intel_spec.models.readers.tensors import Tensor
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import ModelFolder, describe_bundle, open_bundle
from intel_spec.routing.route import Route
from intel_spec.runtime.opening.arguments import Compression
from intel_spec.runtime.opening.finding import Sources

logger = logging.getLogger(__name__)


def convert(source: Source, route: Route) -> ModelFolder:
    """For OpenVINO, a checkpoint is exported on first use."""
    if route.runs_as_it_is:
        source.download_weights()
        return source.folder
    if not source.folder.is_exported:
        from intel_spec.export.on_demand import make_loadable

        return make_loadable(source, route)

    source.download_weights()
    if isinstance(source.folder, BuiltInFolder):
        return source.folder
    folder, wanted = open_bundle(source.folder.path).target, route.options.weight_format
    if wanted not in (None, (folder.record.get("quantization") or {}).get("weight_format")):
        raise UsageError(
            f"{source.name} is already exported, so it cannot become {wanted}. "
            "Drop the weight format, or name the original checkpoint."
        )
    return folder


def convert_target(source: Source, route: Route, compression: Compression) -> ModelFolder:
    config, in_8bit, folder = compression.config, compression.load_in_8bit, source.folder
    if in_8bit and route.info.has_float_graph:
        config = {"bits": 8}
    elif in_8bit or (in_8bit is False and not folder.is_exported):
        is_known = not folder.is_exported or "files" in folder.record
        wanted = ("int8" if in_8bit else "fp32") if is_known else None
        route = route.with_options(weight_format=wanted)
    if config is None:
        return convert(source, route)
    if route.backend != OPENVINO or folder.is_encoder_decoder:
        raise UsageError("quantization_config is for causal models on OpenVINO. Use weight_format.")
    from intel_spec.export.on_demand import requantize

    return requantize(source, config)


def build_encoder(vision: Vision, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Gives the graphs of an encoder that no export has written, over the weights' own memory."""
    from intel_spec.export.on_demand import encoder_graphs

    return encoder_graphs(vision, weights)


def for_bundle(
    sources: Sources, target: Route, draft: Route | None
) -> tuple[ModelFolder, ModelFolder | None]:
    """The torch backend runs a checkpoint as it is, but a bundle holds only exports."""
    from intel_spec.export.on_demand import export_for

    folder = target.folder if target.info.is_exported else export_for(sources.target, target)
    if draft and not draft.info.is_exported:
        source = sources.draft or find_built_in(sources.target)
        assert source
        return folder, export_for(source, draft).as_draft(sources.translates)
    # A built-in head goes along with its target.
    return folder, draft.folder if draft and not draft.info.is_built_in else None


def repeat_warnings(source: Source, route: Route) -> None:
    """Says what the export warned of, and whether it was for another device."""
    if not source.folder.is_exported or isinstance(source.folder, BuiltInFolder):
        return
    bundle, device = describe_bundle(source.folder.path), route.device
    for warning in bundle.manifest.get("report", {}).get("warnings", []):
        logger.warning("%s", warning)
    if (planned := bundle.target.record.get("device")) not in (None, device.kind):
        logger.warning("%s was made for %s, and runs on %s.", source.name, planned, device.label)
