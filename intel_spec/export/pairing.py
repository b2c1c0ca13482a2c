"""Whether a draft can guess for a target, judged from configs and tokenizers alone."""

import re
from dataclasses import dataclass
from typing import Literal

from intel_spec.bundle import Json
from intel_spec.errors import UsageError
from intel_spec.export.sources import Source
from intel_spec.text.tokenizer import has_tokenizer, load_tokenizer

_HEAD_ONLY_NAMES = re.compile(r"eagle|medusa|speculator|dflash|hydra|mtp", re.IGNORECASE)
_HEAD_ONLY_KEYS = ("draft_vocab_size", "medusa_num_heads", "speculators_config", "dflash_config")
_RECURRENT = re.compile(r"mamba|rwkv|recurrent|linear_attention|conv|xlstm|jamba|bamba|zamba|lfm2")
_SAME_FAMILY = "Use a draft of the same family, or --draft-model self."


@dataclass(frozen=True)
class Verdict:
    kind: Literal["same vocabulary", "padded", "needs translation", "unusable"]
    reason: str

    @property
    def usable(self) -> bool:
        return self.kind in ("same vocabulary", "padded")


def check_pair(target: Source, draft: Source) -> None:
    if not (verdict := judge_pair(target, draft)).usable:
        raise UsageError(verdict.reason)


def judge_pair(target: Source, draft: Source) -> Verdict:
    if _is_head_only(draft, target.folder.config):
        return Verdict(
            "unusable",
            f"{draft.name} is a head that reads the target's hidden states, as EAGLE and Medusa "
            f"are. Those are not supported yet. {_SAME_FAMILY}",
        )
    for source in target, draft:
        if reason := unfit_reason(source):
            return Verdict("unusable", reason)
    sizes = [source.folder.config.get("vocab_size") for source in (target, draft)]
    if not (has_tokenizer(target.folder.path) and has_tokenizer(draft.folder.path)):
        kind: Literal["same vocabulary", "padded"] = (
            "padded" if len(set(sizes)) > 1 else "same vocabulary"
        )
        return Verdict(kind, "One model has no tokenizer, so only the sizes were compared.")

    ours, theirs = _tokens_by_id(target), _tokens_by_id(draft)
    # A token that only one side has is harmless. An id with two meanings is not.
    if differing := [index for index, token in theirs.items() if ours.get(index, token) != token]:
        first = min(differing)
        return Verdict(
            "needs translation",
            f"{draft.name} has another tokenizer than {target.name}: {len(differing)} ids differ, "
            f"and id {first} is {theirs[first]!r} against {ours[first]!r}. "
            f"Translation is not supported yet. {_SAME_FAMILY}",
        )
    if sizes[0] != sizes[1] or len(ours) != len(theirs):
        return Verdict(
            "padded",
            f"The ids that both have mean the same. The target has {sizes[0]} rows and "
            f"{len(ours)} tokens, and the draft {sizes[1]} and {len(theirs)}. No flag is needed.",
        )
    return Verdict("same vocabulary", f"All {len(ours)} ids mean the same in both.")


def unfit_reason(source: Source) -> str | None:
    """Why a model can be neither a target nor a draft."""
    config = source.folder.config
    if config.get("is_encoder_decoder"):
        return f"{source.name} is an encoder-decoder. Use a causal language model."
    if _RECURRENT.search(f"{source.folder.model_type} {config.get('layer_types')}"):
        return (
            f"{source.name} has a recurrent state, which cannot be rolled back after a wrong "
            "guess. Use a decoder with ordinary attention, such as Llama, Qwen or Mistral."
        )
    return None


def _is_head_only(draft: Source, target_config: Json) -> bool:
    config = draft.folder.config
    if _HEAD_ONLY_NAMES.search(f"{config.get('architectures')} {draft.folder.model_type}"):
        return True
    # The first EAGLE calls itself Llama: one layer of the target's width, and no tokenizer.
    return any(key in config for key in _HEAD_ONLY_KEYS) or (
        config.get("num_hidden_layers") == 1
        and config.get("hidden_size") == target_config.get("hidden_size")
        and not has_tokenizer(draft.folder.path)
    )


def _tokens_by_id(source: Source) -> dict[int, str]:
    vocabulary = load_tokenizer(source.folder.path, source.trusted).get_vocab()
    return {index: token for token, index in vocabulary.items()}
