"""What a config says of a model's positions, whether or not the model has a family."""

import math
from typing import Any

_Config = dict[str, Any]

UNLIMITED_CONTEXT = 2**31 - 1
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# A config leaves out what equals the default of transformers, as that of Gemma 3 4B does.
_USUAL_CONTEXTS = {
    **dict.fromkeys(["llama", "granite", "granitemoehybrid", "idefics3", "smolvlm"], 2048),
    **dict.fromkeys(["phi3", "starcoder2", "nemotron_h"], 4096),
    "gemma2": 8192,
    **dict.fromkeys(["smollm3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"], 32_768),
    **dict.fromkeys(["qwen3_next", "qwen4", "qwen4_moe", "qwen4_exp", "sdar", "sdar_moe"], 32_768),
    **dict.fromkeys(["lfm2", "lfm2_moe", "lfm3"], 128_000),
    "muse_glimmer": 131_072,
    "glm4_moe_lite": 202_752,
    **dict.fromkeys(["ministral3", "gemma4_unified"], 262_144),
    **dict.fromkeys(["mistral", "mixtral", "gpt_oss", "gemma3", "gemma4"], 131_072),
}


def stated_context(config: _Config) -> int:
    kind = str(config.get("model_type")).removesuffix("_text")
    usual = _USUAL_CONTEXTS.get(kind, UNLIMITED_CONTEXT)
    return next((int(config[key]) for key in _CONTEXT_KEYS if config.get(key)), usual)


def context_of(config: _Config) -> int:
    """Gives the length of the longest text that the model takes."""
    return min(UNLIMITED_CONTEXT, *(_scaled_context(rope, config) for rope in _ropes(config)))


def short_context_of(config: _Config) -> int | None:
    """Gives the length past which LongRoPE takes other factors, for all the tokens of a text."""
    lengths = (
        _original_context(rope, config)
        for rope in _ropes(config)
        if any(
            rope.get(f"long_{name}") != rope.get(f"short_{name}") for name in ("factor", "mscale")
        )
    )
    return next((each for each in lengths if each < context_of(config)), None)


def mended_yarn_scale(config: _Config, scale: float) -> float:
    """Takes the scale that transformers has given YaRN's waves, since it overlooks attn_factor."""
    for rope in _ropes(config):
        if (factor := rope.get("attn_factor")) and not rope.get("attention_factor"):
            growth = context_of(config) / _original_context(rope, config)
            usual = 1 + 0.1 * math.log(max(1, rope.get("factor") or growth))
            if math.isclose(scale, usual, rel_tol=5e-3):  # it may have been through bf16
                return float(usual * factor)
    return scale


def _ropes(config: _Config) -> list[_Config]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def _original_context(rope: _Config, config: _Config) -> int:
    given = config.get(_ORIGINAL_CONTEXT) or rope.get(_ORIGINAL_CONTEXT)
    return int(given or stated_context(config))


def _scaled_context(rope: _Config, config: _Config) -> int:
    """Configs differ in whether the length that they state is before or after RoPE's scaling.

    Past the stated one, dynamic NTK would take its factors from a pass's largest position.
    """
    kind, stated = rope.get("rope_type", rope.get("type")), stated_context(config)
    original, is_gemma = _original_context(rope, config), "gemma3" in str(config.get("model_type"))
    is_scaled_already = is_gemma or (kind == "llama3" and stated > original)
    if kind in ("yarn", "linear", "llama3") and not is_scaled_already:
        return max(stated, int(original * (rope.get("factor") or 1)))
    return stated
