"""Finds the target and the draft that the user named."""

from dataclasses import dataclass, replace

from intel_spec.errors import UsageError
from intel_spec.models.head_folders import as_draft_of
from intel_spec.models.pairing import check_pair, unfit_reason
from intel_spec.models.sources import AUTO, NONE, SELF, Hub, Source, find_source
from intel_spec.routing.choice import route_here
from intel_spec.routing.options import LoadOptions, Name
from intel_spec.runtime.opening.arguments import Compression
from intel_spec.runtime.opening.offering import find_offer, name_to_offer

_CAUSAL_CLASSES = "Session, SpeculativeModelForCausalLM, or `intel-spec generate`"
_CLASSES = {
    "whisper": "SpeculativeModelForSpeechSeq2Seq, or `intel-spec transcribe`",
    "t5": "SpeculativeModelForSeq2SeqLM",
}


@dataclass(frozen=True)
class Sources:
    """The models that the user named, as they are stored."""

    target: Source
    draft: Source | None  # in place of a bundle's own
    translates: bool  # whether that draft has another tokenizer
    compression: Compression  # of the target
    offer: str | None = None  # the name of a draft that nobody asked for, even if it was not found


def find(name: Name, options: LoadOptions, hub: Hub, compression: Compression) -> Sources:
    for device in {options.device, options.draft_device or "auto"} - {"auto"}:  # before a download
        route_here(None, device=device, ov_config=options.ov_config)
    target = find_source(name, options.trust_remote_code, hub)
    if options.draft_model is None or options.draft_model == NONE:
        return Sources(target, None, False, compression)
    if options.draft_model == SELF:
        check_pair(target, target)
        return Sources(target, as_draft_of(target.as_own_draft(), target), False, compression)
    hub = replace(hub, revision=None, subfolder="", gguf_file=None)  # those name the target's files
    if options.draft_model == AUTO:
        # An option that needs a draft must not depend on one that may be left out.
        offer = None if options.draft_device or options.via_sd else name_to_offer(target)
        found, translates = find_offer(offer, target, hub) if offer else (None, False)
        return Sources(target, found, translates, compression, offer)
    draft = find_source(options.draft_model, target.trusted, hub, needs="text")
    translates = check_pair(target, draft).translates
    return Sources(target, as_draft_of(draft, target), translates, compression)


def check_model_type(source: Source, encoder_decoder: str | None) -> None:
    """Refuses any but this type of encoder-decoder, or with None any but a causal model."""
    folder = source.folder
    if encoder_decoder != (folder.model_type if folder.is_encoder_decoder else None):
        cure = _CLASSES.get(folder.model_type, _CAUSAL_CLASSES)
        mismatch = f"{source.name} is a {folder.model_type} model. Use {cure}."
        raise UsageError(unfit_reason(source) or mismatch)
