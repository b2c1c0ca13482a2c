"""Qwen2, which Qwen2.5 also is, and Qwen3 with and without experts."""

from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description


def qwen2(config: Config) -> Description:
    parts = Parts(config, kv_heads=32)
    rope, windows = read_rope(config, parts.head_size), _windows(config, parts)

    def block(layer: int) -> Block:
        mixer = parts.attention(layer, rope, windows[layer], bias=True)
        return parts.block(layer, replace(mixer, output=replace(mixer.output, has_bias=False)))

    return parts.model(map(block, parts.layers))


def qwen3(config: Config) -> Description:
    parts = Parts(config, kv_heads=32, head_size=128)
    rope, windows = read_rope(config, parts.head_size), _windows(config, parts)

    def block(layer: int) -> Block:
        mixer = parts.attention(layer, rope, windows[layer], config.get("attention_bias"))
        return parts.block(layer, replace(mixer, **parts.head_norms(layer)))

    return parts.model(map(block, parts.layers))


def qwen3_moe(config: Config) -> Description:
    parts = Parts(config, kv_heads=4)
    rope, step = read_rope(config, parts.head_size), config.size("decoder_sparse_step", 1)
    window = config.optional("sliding_window", 4096) * bool(config.get("use_sliding_window"))
    config.only("use_qk_norm", True)
    config.only("shared_expert_intermediate_size", 0)
    if not isinstance(dense := config.get("mlp_only_layers") or [], list):
        raise config.unknown("mlp_only_layers")

    def block(layer: int) -> Block:
        mixer = parts.attention(layer, rope, window, config.get("attention_bias"))
        experts = parts.experts(layer, config.size("moe_intermediate_size"))
        experts = replace(experts, normalizes=bool(config.get("norm_topk_prob")))
        is_dense = layer in dense or (layer + 1) % step
        mixer = replace(mixer, **parts.head_norms(layer))
        return parts.block(layer, mixer, None if is_dense else experts)

    return parts.model(map(block, parts.layers))


def _windows(config: Config, parts: Parts) -> list[float]:
    size = config.optional("sliding_window", 4096) * bool(config.get("use_sliding_window"))
    first = config.optional("max_window_layers", 28)
    return parts.windows(size, (layer >= first for layer in parts.layers))
