"""From the names that a user gives to a target and a draft on their devices."""

import logging
import os
from dataclasses import dataclass, replace

from transformers import GenerationConfig

from intel_spec.backends.dispatch import settle
from intel_spec.backends.hardware.profiles import OPENVINO, TORCH, backends_of
from intel_spec.backends.loaded import LoadedModel
from intel_spec.backends.placement import Placement
from intel_spec.backends.tuning import Tuning, is_tunable
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.export.conversion.job import Job
from intel_spec.export.conversion.requantize import Compression, requantize
from intel_spec.export.planning.options import SELF, check_options
from intel_spec.export.planning.quantization import default_quantization
from intel_spec.modeling.generation.keywords import check_setting
from intel_spec.modeling.generation.settings import config_names
from intel_spec.modeling.pair import Pair, share_cache
from intel_spec.models.bundle import Json, ModelFolder, open_bundle
from intel_spec.models.pairing import check_pair
from intel_spec.models.sources import Hub, Source, find_source
from intel_spec.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Prepared:
    """Folders that are ready to load, and where each goes."""

    target: ModelFolder
    placement: Placement
    draft: ModelFolder | None
    draft_placement: Placement | None

    def load(self) -> Pair:
        target = self.load_model(self.target, self.placement)
        draft = None
        if self.draft and self.draft_placement:
            draft = self.load_model(self.draft, self.draft_placement)
        share_cache(target, draft, self.placement.cache_size)
        if not (self.draft and self.draft.is_translated):
            return Pair(target, draft)
        trusted = self.placement.trust_remote_code
        return Pair(
            target, draft, [load_tokenizer(f.path, trusted) for f in (self.target, self.draft)]
        )

    def load_model(self, folder: ModelFolder, placement: Placement) -> LoadedModel:
        tuning = Tuning.load(self.target) if is_tunable(self.placement) else None
        model = LoadedModel.load(
            folder, tuning.apply(placement) if tuning and is_tunable(placement) else placement
        )
        if is_tunable(placement) and placement.kernels == "auto" and not model.engine.bit_exact:
            role = "draft" if placement.drafts else "target"
            logger.warning("The %s runs on %s.", role, model.engine)
        return model


@dataclass(frozen=True)
class Selection:
    """What the user asked for."""

    source: Source
    draft_source: Source | None  # in place of a bundle's own
    asked: Placement
    draft_device: str | None
    compression: Compression
    translates: bool = False  # whether that draft has another tokenizer

    @property
    def trusted(self) -> bool:
        return self.asked.trust_remote_code

    def moved(self, device: str) -> "Selection":
        return replace(self, asked=replace(self.asked, device=device))

    def prepare(self) -> Prepared:
        """Devices are settled first, since a checkpoint is exported for its device."""
        asked, draft_device = self.asked, self.draft_device
        folder, draft_folder = self.source.open_folders()
        if self.draft_source:
            draft_folder = self.draft_source.folder
        if draft_device and not draft_folder:
            raise UsageError("draft_device is set, but there is no draft. Name a draft_model.")

        placement = settle(asked, folder, None if draft_device else draft_folder)
        draft_placement = (
            _place_draft(asked, placement, draft_folder, draft_device) if draft_folder else None
        )
        if asked.cache_size and folder.is_encoder_decoder:
            raise UsageError("cache_size cannot bound an encoder-decoder. Use max_batch.")
        _check_used(asked, [placement, *filter(None, [draft_placement])])
        folder = self._prepare_target(placement)
        if self.draft_source and draft_placement:
            draft_folder = _prepare(self.draft_source, draft_placement).as_draft(self.translates)
        return Prepared(folder, placement, draft_folder, draft_placement)

    def load_draft(self, source: Source, target: Prepared) -> LoadedModel:
        """Another draft for a target that is already loaded."""
        check_pair(self.source, source)
        placement = _place_draft(self.asked, target.placement, source.folder, self.draft_device)
        return target.load_model(_prepare(source, placement), placement)

    def exported(self, prepared: Prepared) -> tuple[ModelFolder, ModelFolder | None]:
        """The torch backend runs a checkpoint as it is, but a bundle holds only exports."""
        target, draft = prepared.target, prepared.draft
        if not target.is_exported:
            target = _plan_job(self.source, prepared.placement).export_alone().target
        if self.draft_source and prepared.draft_placement and draft and not draft.is_exported:
            job = _plan_job(self.draft_source, prepared.draft_placement)
            draft = job.export_alone().target.as_draft(self.translates)
        return target, draft

    def _prepare_target(self, placement: Placement) -> ModelFolder:
        config, in_8bit = self.compression.config, self.compression.load_in_8bit
        folder = self.source.folder
        if in_8bit and folder.is_ir and not folder.has_integer_weights:
            config = {"bits": 8}
        elif in_8bit or (in_8bit is False and not folder.is_exported):
            is_known = not folder.is_exported or "files" in folder.record
            wanted = ("int8" if in_8bit else "fp32") if is_known else None
            placement = replace(placement, weight_format=wanted)
        if config is None:
            return _prepare(self.source, placement)
        if placement.backend != OPENVINO or folder.is_encoder_decoder:
            raise UsageError(
                "quantization_config is for causal models on OpenVINO. Use weight_format."
            )
        return requantize(self.source, config)


def select(
    name: Name,
    draft_name: Name | None,
    asked: Placement,
    draft_device: str | None,
    hub: Hub,
    compression: Compression,
) -> Selection:
    check_options({"weight_format": asked.weight_format})
    for device in {asked.device, draft_device or "auto"} - {"auto"}:  # before any download
        settle(replace(asked, device=device, backend=None, kernels="auto"), None)
    source = find_source(name, asked.trust_remote_code, hub)
    draft = _find_draft(source, draft_name)
    translates = bool(draft and draft is not source and check_pair(source, draft).translates)
    return Selection(source, draft, asked, draft_device, compression, translates)


def read_generation_config(folder: ModelFolder) -> GenerationConfig:
    try:
        return GenerationConfig.from_dict(_usable_defaults(folder))
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"{folder.path}'s generation config is not valid ({summarize(error)}). Correct it."
        ) from error


def _usable_defaults(folder: ModelFolder) -> Json:
    """A value that `generate` would refuse must not make the model useless."""
    entries = dict(folder.generation_config)
    if entries.get("top_k") == -1:  # how vLLM says "no limit"
        entries["top_k"] = 0
    for name in entries.keys() & config_names():
        try:
            check_setting(name, entries[name])
        except UsageError:
            value = entries.pop(name)
            logger.warning(
                "%s=%r in %s's generation config cannot be honoured, and is left out.",
                *(name, value, folder.path),
            )
    return entries


def _find_draft(target: Source, name: Name | None) -> Source | None:
    if name is None:
        return None
    if name == SELF:
        return target.as_own_draft()
    hub = replace(target.hub, revision=None, subfolder="")  # those name the target's files
    return find_source(name, target.trusted, hub)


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
        ("cache_size", asked.cache_size, backends == {OPENVINO} and "npu" not in kinds),
        ("max_batch", (asked.max_batch or 1) > 1, placements[0].kind != "npu"),
    ):
        if is_given and not applies:
            where = f"{placements[0].device} with the {placements[0].backend} backend"
            raise UsageError(f"{option} cannot apply on {where}. Drop it, or choose the device.")


def _plan_job(source: Source, placement: Placement) -> Job:
    quantization = default_quantization(
        placement.kind, placement.backend, placement.drafts, placement.weight_format
    )
    return Job.plan(source, quantization, placement.kind, str(placement.backend))


def _prepare(source: Source, placement: Placement) -> ModelFolder:
    """The folder to load. For OpenVINO, a checkpoint is exported on first use."""
    if not source.folder.is_exported:
        job = _plan_job(source, placement)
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
