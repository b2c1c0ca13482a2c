"""Llama, which SmolLM2 also is, and its close relatives."""

from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import make_rope, read_rope
from intel_spec.models.layers.attention import Sharpening
from intel_spec.models.layers.description import Description


def llama(config: Config) -> Description:
    parts = Parts(config)
    rope, bias = read_rope(config, parts.head_size), config.get("attention_bias")
    return parts.model(parts.block(n, parts.attention(n, rope, bias=bias)) for n in parts.layers)


def mistral(config: Config) -> Description:
    parts = Parts(config, kv_heads=8)
    rope, window = read_rope(config, parts.head_size), config.optional("sliding_window", 4096)
    return parts.model(parts.block(n, parts.attention(n, rope, window)) for n in parts.layers)


def ministral3(config: Config) -> Description:
    """Past its original context, its queries grow with their positions."""
    parts, given = Parts(config, 8, 128, ("rms_norm_eps", 1e-5)), config.get("rope_parameters")
    if not isinstance(given, dict):
        raise config.unknown("rope_parameters")
    own, original = Config(given, "RoPE parameters"), "original_max_position_embeddings"
    rate = own.optional("llama_4_scaling_beta")
    rope = make_rope(config, own.unread(), parts.head_size, 1e6)
    sharpening = Sharpening(rate, own.size(original)) if rate else None
    window = config.optional("sliding_window")
    mixers = (
        replace(parts.attention(n, rope, window), sharpening=sharpening) for n in parts.layers
    )
    return parts.model(map(parts.block, parts.layers, mixers))


def mixtral(config: Config) -> Description:
    parts = Parts(config, kv_heads=8, epsilon=("rms_norm_eps", 1e-5))
    rope, window = read_rope(config, parts.head_size, 1e6), config.optional("sliding_window")
    return parts.model(
        parts.block(n, parts.attention(n, rope, window), parts.experts(n, parts.inner))
        for n in parts.layers
    )


def smollm3(config: Config) -> Description:
    """Every fourth layer has no positions. The list no_rope_layers marks those that do."""
    parts = Parts(config, kv_heads=4)
    rope, bias = read_rope(config, parts.head_size, 2e6), config.get("attention_bias")
    interval = config.size("no_rope_layer_interval", 4)
    turns = config.each("no_rope_layers", [(n + 1) % interval for n in parts.layers])
    size = config.optional("sliding_window") * bool(config.get("use_sliding_window"))
    windows = parts.windows(size, (not each for each in turns))
    mixers = (
        parts.attention(n, rope if turns[n] else None, windows[n], bias) for n in parts.layers
    )
    return parts.model(map(parts.block, parts.layers, mixers), is_tied=True)
