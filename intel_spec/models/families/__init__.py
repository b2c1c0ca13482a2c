"""Families, each of which turns the configs of an architecture into descriptions."""

from collections.abc import Callable

from intel_spec.models.bundle import Json
from intel_spec.models.description import Description
from intel_spec.models.families import gemma, granite, llama, phi3, qwen, starcoder2
from intel_spec.models.families.config import Config, UndescribedError

FAMILIES: dict[str, Callable[[Config], Description]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "smollm3": llama.smollm3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "phi3": phi3.phi3,
    "granite": granite.granite,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "starcoder2": starcoder2.starcoder2,
}


def describe(entries: Json) -> Description:
    """Raises UndescribedError unless a family accounts for all that the config says."""
    if not (family := FAMILIES.get(str(entries.get("model_type")))):
        raise UndescribedError(f"{entries.get('model_type')} models have no family")
    config = Config(entries)
    description = family(config)
    config.check_all_is_read()
    return description
