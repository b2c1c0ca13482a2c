"""Families, each of which turns the configs of an architecture into descriptions."""

from collections.abc import Callable

from intel_spec.models.families import (
    gemma,
    gemma4,
    glm,
    gpt_oss,
    granite,
    lfm2,
    lfm3,
    llama,
    muse_glimmer,
    nemotron_h,
    phi3,
    pipo,
    qwen,
    qwen3_5,
    qwen3_next,
    qwen4,
    sdar,
    starcoder2,
)
from intel_spec.models.families.config import Config, UndescribedError
from intel_spec.models.families.schemes import Scheme, read_scheme
from intel_spec.models.layers.description import Description, Writes
from intel_spec.models.storage.bundle import Json

FAMILIES: dict[str, Callable[[Config], Description]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral3": llama.ministral3,
    "mixtral": llama.mixtral,
    "smollm3": llama.smollm3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_next": qwen3_next.qwen3_next,
    "qwen4_text": qwen4.qwen4,
    "qwen4_moe_text": qwen4.qwen4_moe,
    "qwen4_exp_text": qwen4.qwen4_moe,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "lfm3": lfm3.lfm3,
    "nemotron_h": nemotron_h.nemotron_h,
    "glm4_moe_lite": glm.glm4_moe_lite,
    "muse_glimmer_text": muse_glimmer.muse_glimmer,
    "gpt_oss": gpt_oss.gpt_oss,
    "phi3": phi3.phi3,
    "granite": granite.granite,
    "granitemoehybrid": granite.granite_hybrid,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "starcoder2": starcoder2.starcoder2,
    "sdar": sdar.sdar,
    "sdar_moe": sdar.sdar_moe,
}
# Models whose text passes through their nested language model alone, and what its config omits.
_NESTING: dict[str, Json] = {
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
    **{name: {"model_type": f"{name}_text"} for name in ("qwen4", "qwen4_moe", "qwen4_exp")},
    "gemma3": {"model_type": "gemma3_text", "vocab_size": 262_208, "num_attention_heads": 8},
    "gemma4": {"model_type": "gemma4_text"},
    "gemma4_unified": {"model_type": "gemma4_unified_text"},
    "muse_glimmer": {"model_type": "muse_glimmer_text"},
    "mistral3": {"model_type": "mistral"},
    "idefics3": {"model_type": "llama"},
    "smolvlm": {"model_type": "llama"},
}
_OUTER = "tie_word_embeddings", "quantization_config", "compressor_type", pipo.PAD_KEY


def language_config(entries: Json) -> Json:
    """Gives the config of the language model, which a model that sees has nested."""
    usual, nested = _NESTING.get(str(entries.get("model_type"))), entries.get("text_config")
    if usual and isinstance(nested, dict):
        if pipo.is_pipo(entries):
            usual = usual | {"compressor_type": "linear"}
        return usual | nested | {name: entries[name] for name in _OUTER if name in entries}
    return entries


def describe(entries: Json) -> Description:
    """Raises UndescribedError unless a family accounts for all that the config says."""
    entries = language_config(entries)
    if not (family := FAMILIES.get(str(entries.get("model_type")))):
        classes = str(entries.get("architectures")).lower()
        kin = (name for name in FAMILIES if f"'{name}forcausallm'" in classes)
        hint = next((f" (its class is that of the model_type {name})" for name in kin), "")
        raise UndescribedError(f"{entries.get('model_type')} models have no family{hint}")
    config = Config(entries)
    if read_scheme(entries):
        config.ignore("quantization_config")
    description = family(config)
    if pipo.is_pipo(entries):
        description = pipo.with_pairs(description, config)
    config.check_all_is_read()
    return description


def describe_or_none(entries: Json) -> Description | None:
    try:
        return describe(entries)
    except UndescribedError:
        return None


def scheme_of(entries: Json) -> Scheme | None:
    """Says how a checkpoint is quantized. It raises UnreadableSchemeError, as `describe` does."""
    return read_scheme(language_config(entries))


def writes(entries: Json) -> Writes:
    """This holds even for a config that no family accepts, which then nothing else may run."""
    if pipo.is_pipo(language_config(entries)):
        return "pairs"
    return "blocks" if FAMILIES.get(str(entries.get("model_type"))) in sdar.BOTH else "tokens"


def is_recurrent(entries: Json) -> bool:
    description = describe_or_none(entries)
    return bool(description and description.is_recurrent)
