"""From the names that a user gives to a target and a draft on their devices."""

import logging
import os
from dataclasses import replace

from transformers import GenerationConfig

from intel_spec.backends.dispatch import settle
from intel_spec.backends.loaded import LoadedModel
from intel_spec.backends.placement import Placement
from intel_spec.backends.profiles import OPENVINO, TORCH, backends_of
from intel_spec.backends.tuning import Tuning, is_tunable
from intel_spec.bundle import ModelFolder, open_bundle
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.export.job import Job
from intel_spec.export.options import SELF, check_options, default_quantization
from intel_spec.export.pairing import check_pair
from intel_spec.export.sources import Source, find_source

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]


def load_models(
    name: Name, draft_name: Name | None, asked: Placement, draft_device: str | None
) -> tuple[LoadedModel, LoadedModel | None]:
    """Devices are settled first, since a checkpoint is exported for its device."""
    check_options({"weight_format": asked.weight_format})
    for device in {asked.device, draft_device or "auto"} - {"auto"}:  # before any download
        settle(replace(asked, device=device, backend=None, kernels="auto"), None)
    source = find_source(name, asked.trust_remote_code)
    folder, draft_folder = source.open_folders()
    draft_source = _find_draft(source, draft_name)
    if draft_source:
        draft_folder = draft_source.open_folders()[0]
    if draft_device and not draft_folder:
        raise UsageError("draft_device is set, but there is no draft. Name a draft_model.")

    placement = settle(asked, folder, None if draft_device else draft_folder)
    draft_placement = (
        _place_draft(asked, placement, draft_folder, draft_device) if draft_folder else None
    )
    _check_used(asked, [placement, *filter(None, [draft_placement])])
    folder = _prepare(source, placement)
    if draft_source and draft_placement:
        draft_folder = _prepare(draft_source, draft_placement)

    tuning = Tuning.load(folder) if is_tunable(placement) else None
    target = LoadedModel.load(folder, tuning.apply(placement) if tuning else placement)
    if not (draft_folder and draft_placement):
        return target, None
    if tuning and is_tunable(draft_placement):
        draft_placement = tuning.apply(draft_placement)
    return target, LoadedModel.load(draft_folder, draft_placement)


def read_generation_config(folder: ModelFolder) -> GenerationConfig:
    try:
        return GenerationConfig.from_dict(folder.generation_config)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"{folder.path}'s generation config is not valid ({summarize(error)}). Correct it."
        ) from error


def _find_draft(target: Source, name: Name | None) -> Source | None:
    if name is None:
        return None
    if name == SELF:
        return target.as_own_draft()
    check_pair(target, draft := find_source(name, target.trusted))
    return draft


def _place_draft(
    asked: Placement, target: Placement, folder: ModelFolder, device: str | None
) -> Placement:
    planned = folder.record.get("device")
    if not device and asked.kind == "auto" and planned not in (None, target.kind):
        device = "auto"  # the bundle was made for two devices
    draft = replace(target, device=device or target.device, weight_format=None, drafts=True)
    follows = not folder.is_exported and target.backend in backends_of(draft.kind)
    kernels = target.kernels if draft.kind == "cpu" and (follows or folder.is_ir) else "auto"
    return settle(
        replace(draft, backend=target.backend if follows else None, kernels=kernels), folder
    )


def _check_used(asked: Placement, placements: list[Placement]) -> None:
    """No option is ignored."""
    kinds, backends = {each.kind for each in placements}, {each.backend for each in placements}
    npu_properties = any(name.startswith("NPU") for name in asked.ov_config)
    for option, is_given, applies in (
        ("ov_config", asked.ov_config, OPENVINO in backends),
        ("ov_config's NPU properties", npu_properties, "npu" in kinds),
        ("torch_config", asked.torch_config, TORCH in backends),
        ("threads", asked.threads, "cpu" in kinds),
        ("numa_node", asked.numa_node is not None, "cpu" in kinds),
        ("max_batch", (asked.max_batch or 1) > 1, placements[0].kind != "npu"),
    ):
        if is_given and not applies:
            where = f"{placements[0].device} with the {placements[0].backend} backend"
            raise UsageError(f"{option} cannot apply on {where}. Drop it, or choose the device.")


def _prepare(source: Source, placement: Placement) -> ModelFolder:
    """The folder to load. For OpenVINO, a checkpoint is exported on first use."""
    if not source.folder.is_exported:
        quantization = default_quantization(
            placement.kind, placement.backend, placement.drafts, placement.weight_format
        )
        job = Job.plan(source, quantization, placement.kind, str(placement.backend))
        if placement.backend == OPENVINO:
            return job.export_alone().target
        source.download_weights()
        return source.folder

    source.download_weights()
    bundle = open_bundle(source.folder.path)
    held = (bundle.target.record.get("quantization") or {}).get("weight_format")
    if placement.weight_format not in (None, held):
        raise UsageError(
            f"{source.name} is already exported, so it cannot become {placement.weight_format}. "
            "Drop the weight format, or name the original checkpoint."
        )
    for warning in bundle.manifest.get("report", {}).get("warnings", []):
        logger.warning("%s", warning)
    if (planned := bundle.target.record.get("device")) not in (None, placement.kind):
        logger.warning(
            "%s was made for %s, and runs on %s.", source.name, planned, placement.device
        )
    return bundle.target
