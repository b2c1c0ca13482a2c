"""Whether a draft can guess for a target, judged from configs and tokenizers alone."""

import re
from dataclasses import dataclass
from typing import Literal

from intel_spec.errors import UsageError
from intel_spec.models.families import describe, describe_or_none, writes
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.head_folders import as_draft_of
from intel_spec.models.heads import is_head
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import ENCODER_DECODERS, Json
from intel_spec.text.byte_tokens import differing_ids
from intel_spec.text.loading import has_tokenizer, load_tokenizer

_RECURRENT = re.compile(r"mamba|rwkv|recurrent|linear_attention|conv|xlstm|jamba|bamba|zamba|lfm2")
# Hybrids such as Falcon-H1 show their state only in its settings.
_RECURRENT_KEYS = ("mamba_", "ssm_", "linear_conv_", "conv_kernel", "hybrid_override_pattern")
_SAME_FAMILY = "Use a draft of the same family, or --draft-model self."


@dataclass(frozen=True)
class Verdict:
    """Says whether a model or a pair will work, and why."""

    kind: Literal["same vocabulary", "padded", "needs translation", "head", "unusable"]
    reason: str

    @property
    def usable(self) -> bool:
        return self.kind != "unusable"

    @property
    def translates(self) -> bool:
        return self.kind == "needs translation"


def check_pair(target: Source, draft: Source) -> Verdict:
    if not (verdict := judge_pair(target, draft)).usable:
        raise UsageError(verdict.reason)
    return verdict


def judge_pair(target: Source, draft: Source) -> Verdict:
    if is_head(draft.folder.config):
        return _judge_head(target, draft)
    if _is_first_eagle(draft, target.folder.text_config):
        return Verdict(
            "unusable",
            f"{draft.name} looks like a head of EAGLE or EAGLE-2, which are not supported. "
            "Use an EAGLE-3 head.",
        )
    for source in target, draft:
        if reason := unfit_reason(source):
            return Verdict("unusable", reason)
    if reason := _mismatch(target, draft) or _other_manner(target, draft):
        return Verdict("unusable", reason)
    sizes = [source.folder.text_config.get("vocab_size") for source in (target, draft)]
    if not (has_tokenizer(target.folder.path) and has_tokenizer(draft.folder.path)):
        kind: Literal["same vocabulary", "padded"] = (
            "padded" if len(set(sizes)) > 1 else "same vocabulary"
        )
        return Verdict(kind, "One model has no tokenizer, so only the sizes were compared.")

    ours, theirs = (load_tokenizer(each.folder.path, each.trusted) for each in (target, draft))
    if differing := differing_ids(ours, theirs):
        first = min(differing)
        facts = (
            f"{draft.name} has another tokenizer than {target.name}: {len(differing)} ids differ, "
            f"and id {first} is {differing[first][1]!r} against {differing[first][0]!r}."
        )
        if target.folder.is_encoder_decoder or writes(target.folder.config) != "tokens":
            return Verdict("unusable", f"{facts} {_SAME_FAMILY}")
        return Verdict("needs translation", f"{facts} Its guesses are translated, with no flag.")
    counts = [len(each.vocabulary()) for each in (ours, theirs)]
    if sizes[0] != sizes[1] or counts[0] != counts[1]:
        return Verdict(
            "padded",
            f"The ids that both have mean the same. The target has {sizes[0]} rows and "
            f"{counts[0]} tokens, and the draft {sizes[1]} and {counts[1]}. No flag is needed.",
        )
    return Verdict("same vocabulary", f"All {counts[0]} ids mean the same in both.")


def unfit_reason(source: Source) -> str | None:
    """Why a model can be neither a target nor a draft."""
    config = source.folder.text_config
    if source.head:
        return None
    if is_head(source.folder.config):
        return f"{source.name} is a drafting head, which cannot run alone. Name it as the draft."
    if source.folder.is_encoder_decoder and source.folder.model_type not in ENCODER_DECODERS:
        return f"{source.name} is an encoder-decoder that is not supported. Use Whisper or T5."
    if writes(source.folder.config) != "tokens":
        try:
            describe(source.folder.config)
        except UndescribedError as reason:
            return f"Only the executor could run {source.name}, but {reason}. Correct its config."
    kinds = f"{source.folder.model_type} {config.get('model_type')} {config.get('layer_types')}"
    if _RECURRENT.search(kinds) or any(
        key.startswith(_RECURRENT_KEYS) and config[key] for key in config
    ):
        try:
            describe(source.folder.config)
        except UndescribedError as reason:
            return (
                f"{source.name} has a recurrent state, which cannot be rolled back after a wrong "
                f"guess, since {reason}. Use a model such as Qwen3.5, LFM2 or Llama."
            )
    return None


def _judge_head(target: Source, draft: Source) -> Verdict:
    if reason := unfit_reason(target) or _other_manner(target, draft):
        return Verdict("unusable", reason)
    try:
        head = as_draft_of(draft, target).head
    except UsageError as error:
        return Verdict("unusable", str(error))
    assert head
    layers = ", ".join(map(str, sorted({tap.block for tap in head.taps})))
    return Verdict(
        "head",
        f"It is a drafting head ({head.kind}) that fits the target's width and vocabulary, and "
        f"reads its layers {layers}, counted from 0.",
    )


def _is_first_eagle(draft: Source, target_config: Json) -> bool:
    """It calls itself Llama, and has one layer of the target's width and no tokenizer."""
    config = draft.folder.config
    return (
        config.get("num_hidden_layers") == 1
        and config.get("hidden_size") == target_config.get("hidden_size")
        and not has_tokenizer(draft.folder.path)
    )


def _other_manner(target: Source, draft: Source) -> str | None:
    """A diffusion model's draft must take the same steps."""
    if "pairs" in (manners := [writes(each.folder.config) for each in (target, draft)]):
        name = (target if manners[0] == "pairs" else draft).name
        return f"{name} is a PIPO model, which neither takes a draft nor is one. Run it alone."
    if "blocks" not in manners:
        return None
    models = (describe_or_none(each.folder.config) for each in (target, draft))
    if len({each and (each.diffusion, each.vocabulary) for each in models}) == 1:
        return None
    return (
        f"{draft.name} cannot draft for {target.name}: a diffusion model pairs only with one that "
        f"has the same block_size, mask_token_id and vocab_size. {_SAME_FAMILY}"
    )


def _mismatch(target: Source, draft: Source) -> str | None:
    """An encoder-decoder's draft must read the same input."""
    ours, theirs = target.folder, draft.folder
    if not (ours.is_encoder_decoder or theirs.is_encoder_decoder):
        return None
    if ours.model_type != theirs.model_type or not theirs.is_encoder_decoder:
        return (
            f"A {theirs.model_type} model cannot draft for a {ours.model_type} model: an "
            f"encoder-decoder pairs only with a whole one of its kind. {_SAME_FAMILY}"
        )
    if ours.config.get("num_mel_bins") != theirs.config.get("num_mel_bins"):
        return f"{draft.name} hears another number of mel bins than {target.name}. {_SAME_FAMILY}"
    return None
