"""From the names that a user gives to a target and a draft on their devices."""

import logging
import os
from dataclasses import dataclass, replace

from intel_spec.decoding.runner import ResumingRunner
from intel_spec.engines.amx import choose_on_amx
from intel_spec.engines.audition import passes_audition
from intel_spec.engines.dispatch import (
    UncoveredHeadError,
    check_head_placement,
    settle,
    takes_gguf,
)
from intel_spec.engines.loaded import LoadedModel
from intel_spec.engines.tuning import Tuning, is_tunable
from intel_spec.errors import UsageError
from intel_spec.hardware.profiles import OPENVINO, TORCH, WEIGHT_FORMATS, backends_of
from intel_spec.models.head_folders import BuiltInFolder, as_draft_of, find_built_in, head_in
from intel_spec.models.heads import is_head
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.pairing import check_pair, unfit_reason
from intel_spec.models.sources import SELF, Hub, Source, find_source
from intel_spec.models.storage.bundle import ModelFolder, describe_bundle, open_bundle
from intel_spec.options import one_of
from intel_spec.routing.placement import Placement
from intel_spec.runtime.opening.arguments import Compression
from intel_spec.runtime.opening.pair import Pair, share_cache
from intel_spec.text.loading import has_tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]

_CAUSAL_CLASSES = "Session, SpeculativeModelForCausalLM, or `intel-spec generate`"
_CLASSES = {
    "whisper": "SpeculativeModelForSpeechSeq2Seq, or `intel-spec transcribe`",
    "t5": "SpeculativeModelForSeq2SeqLM",
}


@dataclass(frozen=True)
class Prepared:
    """Folders that are ready to load, and where each goes."""

    target: ModelFolder
    placement: Placement
    draft: ModelFolder | None
    draft_placement: Placement | None
    head: DraftHead | None = None  # if the draft is one
    is_tentative: bool = False  # whether `auto` has yet to check an accelerator among these

    def load(self) -> Pair:
        taps = self.head.taps if self.head else ()
        target = self.load_model(self.target, replace(self.placement, taps=taps))
        try:
            return self._pair_with(target)
        except BaseException:
            target.close()
            raise

    def _pair_with(self, target: LoadedModel) -> Pair:
        draft = self._load_draft(target)
        share_cache(target, draft, self.placement.cache_size)
        if folder := self.placement.prefix_dir:
            target.keep_prefixes(folder, self.placement.prefix_dir_size)
        if not (draft and self.draft and self.draft.is_translated):
            return Pair(target, draft)
        trusted = self.placement.trust_remote_code
        return Pair(
            target, draft, [load_tokenizer(f.path, trusted) for f in (self.target, self.draft)]
        )

    def load_model(self, folder: ModelFolder, placement: Placement) -> LoadedModel:
        if is_tunable(placement):
            tuning = Tuning.load(self.target) if is_tunable(self.placement) else None
            placement = choose_on_amx(folder, tuning.apply(placement) if tuning else placement)
        model = LoadedModel.load(folder, placement)
        if isinstance(model.runner, ResumingRunner) and model.runner.limits.resumes:
            model.runner.remember_after(_turn_ends(folder, placement.trust_remote_code))
        return _announced(model, placement)

    def _load_draft(self, target: LoadedModel) -> LoadedModel | None:
        folder, placement = self.draft, self.draft_placement
        if not (folder and placement):
            return None
        if self.head and target.runner.limits.rolls_back:
            try:
                return _announced(target.load_head(folder, self.head, placement), placement)
            except UncoveredHeadError as error:
                if not isinstance(folder, BuiltInFolder):
                    raise
                logger.warning("The built-in head is not used. %s", error)
                return None
        if (
            target.runner.limits.rolls_back
            and (draft := self.load_model(folder, placement)).runner.limits.rolls_back
        ):
            return draft
        logger.warning("The draft is not used, since a state cannot be rolled back here.")
        return None


def _announced(model: LoadedModel, placement: Placement) -> LoadedModel:
    is_slower = is_tunable(placement) and placement.kernels == "auto" and not model.engine.bit_exact
    if is_slower or model.engine.is_lossy or not model.runner.limits.rolls_back:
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
    auditions: bool = True  # False leaves the devices untouched, since a check takes a card

    @property
    def trusted(self) -> bool:
        return self.asked.trust_remote_code

    def check_model_type(self, encoder_decoder: str | None) -> None:
        """Refuses any but this type of encoder-decoder, or with None any but a causal model."""
        folder = self.source.folder
        if encoder_decoder != (folder.model_type if folder.is_encoder_decoder else None):
            cure = _CLASSES.get(folder.model_type, _CAUSAL_CLASSES)
            mismatch = f"{self.source.name} is a {folder.model_type} model. Use {cure}."
            raise UsageError(unfit_reason(self.source) or mismatch)

    def moved(self, device: str) -> "Selection":
        return replace(self, asked=replace(self.asked, device=device))

    def prepare(self) -> Prepared:
        """Devices are settled first, since a checkpoint is exported for its device."""
        if built_in := self._built_in():
            return replace(self, draft_source=built_in).prepare()
        asked, draft_device = self.asked, self.draft_device
        folder, draft_folder = self.source.open_folders()
        if self.draft_source:
            draft_folder = self.draft_source.folder
        if draft_device and not draft_folder:
            raise UsageError("draft_device is set, but there is no draft. Name a draft_model.")

        placement = settle(asked, folder, None if draft_device else draft_folder)
        target = None
        # Whoever asks for several cards has named their kind.
        if asked.kind == "auto" and placement.kind != "cpu" and placement.ranks == 1:
            # It gets the CPU's weights, so that `auto` costs no accuracy and no second export.
            is_ir = placement.backend == OPENVINO
            target = self._prepare_target(replace(placement, device="cpu") if is_ir else placement)
            if self.auditions and not passes_audition(target, placement):
                return self.moved("cpu").prepare()
        draft_placement = (
            self._place_draft(self.draft_source, draft_folder, placement) if draft_folder else None
        )
        if asked.cache_size and folder.is_encoder_decoder:
            raise UsageError("cache_size cannot bound an encoder-decoder. Use max_batch.")
        _check_used(asked, placements := [placement, *filter(None, [draft_placement])])
        head = head_in(draft_folder, folder) if draft_folder else None
        if head and draft_placement:
            name = self.draft_source.name if self.draft_source else "The draft"
            check_head_placement(name, placement, draft_placement)
        if asked.via_sd and (head or not draft_folder):
            raise UsageError(
                "VIA-SD judges the guesses of a whole draft model. Name one, or drop it."
            )
        target = target or self._prepare_target(placement)
        if self.draft_source and draft_placement:
            draft_folder = _prepare(self.draft_source, draft_placement).as_draft(self.translates)
        is_auto = "auto" in (asked.kind, str(draft_device).lower())
        is_tentative = is_auto and not self.auditions and any(p.kind != "cpu" for p in placements)
        for source, where in zip((self.source, self.draft_source), placements, strict=False):
            if source and not is_tentative:
                _repeat_warnings(source, where)
        return Prepared(target, placement, draft_folder, draft_placement, head, is_tentative)

    def load_draft(self, source: Source, target: Prepared) -> LoadedModel:
        """Another draft for a target that is already loaded."""
        if check_pair(self.source, source).kind == "head":
            raise UsageError(f"{source.name} is a head. Load the target with it as draft_model.")
        placement = self._place_draft(source, source.folder, target.placement)
        folder = _prepare(source, placement)
        _repeat_warnings(source, placement)
        return target.load_model(folder, placement)

    def exported(self, prepared: Prepared) -> tuple[ModelFolder, ModelFolder | None]:
        """The torch backend runs a checkpoint as it is, but a bundle holds only exports."""
        from intel_spec.export.on_demand import export_for

        target, draft = prepared.target, prepared.draft
        if not target.is_exported:
            target = export_for(self.source, prepared.placement)
        source = self.draft_source or self._built_in()
        if source and prepared.draft_placement and draft and not draft.is_exported:
            draft = export_for(source, prepared.draft_placement).as_draft(self.translates)
        return target, None if isinstance(draft, BuiltInFolder) else draft  # it goes along

    def _built_in(self) -> Source | None:
        """Gives the target's own head, if no other draft is named and the executor will run it."""
        folder, own = self.source.open_folders()
        if self.draft_source or own or not (found := find_built_in(self.source)):
            return None
        placement = settle(self.asked, folder)
        is_native = (placement.kind, placement.backend) == (
            "cpu",
            OPENVINO,
        ) and placement.kernels != "stock"
        return found if is_native and placement.weight_format in (None, "int8", "int4") else None

    def _place_draft(
        self, source: Source | None, folder: ModelFolder, target: Placement
    ) -> Placement:
        """With no source, the folder is the bundle's own draft."""
        device, planned = self.draft_device, folder.record.get("device")
        if not device and self.asked.kind == "auto" and planned not in (None, target.kind):
            device = "auto"  # the bundle was made for two devices
        placement = _draft_on(device or target.device, folder, target)
        if str(device).lower() != "auto" or placement.device in ("cpu", target.device):
            return placement
        if is_head(folder.config):  # it has no logits of its own to check
            return _draft_on(target.device, folder, target)
        ready = _prepare(source, placement) if source else folder
        if self.auditions and not passes_audition(ready, placement):
            return _draft_on("cpu", folder, target)
        return placement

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
        from intel_spec.export.on_demand import requantize

        return requantize(self.source, config)


def select(
    name: Name,
    draft_name: Name | None,
    asked: Placement,
    draft_device: str | None,
    hub: Hub,
    compression: Compression,
) -> Selection:
    one_of(*WEIGHT_FORMATS, spell=str).check("--weight-format", asked.weight_format)
    alone = replace(asked.without_formats(), tensor_parallel=None)
    for device in {asked.device, draft_device or "auto"} - {"auto"}:  # before any download
        settle(replace(alone, device=device, backend=None, kernels="auto"), None)
    source = find_source(name, asked.trust_remote_code, hub)
    draft = _find_draft(source, draft_name)
    translates = bool(draft and draft is not source and check_pair(source, draft).translates)
    draft = draft and as_draft_of(draft, source)
    return Selection(source, draft, asked, draft_device, compression, translates)


def _turn_ends(folder: ModelFolder, trusted: bool) -> set[int]:
    told = load_tokenizer(folder.path, trusted).turn_ends if has_tokenizer(folder.path) else ()
    return {*folder.eos_token_ids, *told}


def _find_draft(target: Source, name: Name | None) -> Source | None:
    if name is None:
        return None
    if name == SELF:
        return target.as_own_draft()
    hub = replace(
        target.hub, revision=None, subfolder="", gguf_file=None
    )  # those name the target's files
    return find_source(name, target.trusted, hub)


def _draft_on(device: str, folder: ModelFolder, target: Placement) -> Placement:
    draft = replace(
        target.without_formats(),
        device=device,
        weight_format=None,
        tensor_parallel=None,
        drafts=True,
    )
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


def _prepare(source: Source, placement: Placement) -> ModelFolder:
    """The folder to load. For OpenVINO, a checkpoint is exported on first use."""
    if source.folder.is_quantized_gguf and takes_gguf(placement):
        return source.folder
    if not source.folder.is_exported:
        from intel_spec.export.on_demand import make_loadable

        return make_loadable(source, placement)

    source.download_weights()
    if isinstance(source.folder, BuiltInFolder):
        return source.folder
    bundle = open_bundle(source.folder.path)
    held = (bundle.target.record.get("quantization") or {}).get("weight_format")
    if placement.weight_format not in (None, held):
        raise UsageError(
            f"{source.name} is already exported, so it cannot become {placement.weight_format}. "
            "Drop the weight format, or name the original checkpoint."
        )
    return bundle.target


def _repeat_warnings(source: Source, placement: Placement) -> None:
    """Says what the export warned of, and whether it was for another device."""
    if not source.folder.is_exported or isinstance(source.folder, BuiltInFolder):
        return
    bundle = describe_bundle(source.folder.path)
    for warning in bundle.manifest.get("report", {}).get("warnings", []):
        logger.warning("%s", warning)
    if (planned := bundle.target.record.get("device")) not in (None, placement.kind):
        logger.warning(
            "%s was made for %s, and runs on %s.", source.name, planned, placement.device
        )
