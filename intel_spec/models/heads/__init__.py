"""Drafting heads: small models that guess from the hidden states of one target."""

import re
from collections.abc import Callable

from intel_spec.models.families.config import Config, UndescribedError
from intel_spec.models.heads import assistant, dflash, eagle3, mtp
from intel_spec.models.heads.common import require_equal
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.description import Description
from intel_spec.models.storage.bundle import Json

Describer = Callable[[Config, Description], DraftHead]

# By speculators_model_type, which the configs of the speculators library have.
_SPECULATORS: dict[str, Describer] = {
    "eagle3": eagle3.speculators,
    "dflash": dflash.speculators,
    "dspark": dflash.dspark,
    "mtp": mtp.mtp,
}
_NAMES = re.compile(r"eagle|medusa|speculator|dflash|dspark|hydra|mtp|assistant", re.IGNORECASE)
_KEYS = ("draft_vocab_size", "medusa_num_heads", "speculators_model_type", "dflash_config")


def is_head(entries: Json) -> bool:
    names = f"{entries.get('architectures')} {entries.get('model_type')}"
    return bool(_NAMES.search(names)) or any(key in entries for key in _KEYS)


def describe_head(entries: Json, target: Description) -> DraftHead:
    """Raises UndescribedError, with the reason, for a head that is unknown or does not fit."""
    config, architectures = Config(entries), str(entries.get("architectures"))
    if kind := config.get("speculators_model_type"):
        config.ignore("speculators_config|base_model_.*|has_no_defaults_at_init|tie_word_.*")
        require_equal("vocabulary", config.get("vocab_size", target.vocabulary), target.vocabulary)
        describer = _SPECULATORS.get(str(kind))
    elif entries.get("model_type") == "gemma4_assistant":
        describer = assistant.assistant
    elif "dflash_config" in entries or re.search("D(Flash|Spark)DraftModel", architectures):
        describer = dflash.original
    else:
        is_third = "draft_vocab_size" in entries or "eagle3" in architectures.lower()
        describer = eagle3.original if is_third else None
    if not describer:
        raise UndescribedError("it is none of EAGLE-3, DFlash, DSpark, MTP and Gemma 4's assistant")
    head = describer(config, target)
    config.check_all_is_read()
    return head
