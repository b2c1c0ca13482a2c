"""Gemma 2 and 3, which normalize both before and after each half of a block."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import make_rope, read_rope
from intel_spec.models.layers.attention import Rope
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description


def gemma2(config: Config) -> Description:
    parts = _parts(config)
    rope, cap = read_rope(config, parts.head_size), config.optional("attn_logit_softcapping", 50)
    windows = parts.windows(
        config.optional("sliding_window", 4096), (n % 2 == 0 for n in parts.layers)
    )
    config.get("sliding_window_size")  # a copy of sliding_window, which no code reads
    blocks = (_block(parts, config, n, rope, windows[n], cap=cap) for n in parts.layers)
    return _model(parts, config, blocks, logit_cap=30)


def gemma3(config: Config) -> Description:
    """Layers with a window have positions of their own, which are never scaled."""
    parts, period = _parts(config), config.size("sliding_window_pattern", 6)
    slides = ((n + 1) % period > 0 for n in parts.layers)
    windows = parts.windows(config.optional("sliding_window", 4096), slides)
    by_kind = config.get("rope_parameters") or {}
    if not isinstance(by_kind, dict):
        raise config.unknown("rope_parameters")
    kinds = Config(by_kind, "RoPE parameters")
    kinds.ignore("(sliding|full)_attention")
    kinds.only("rope_type", "default")  # transformers may save this beside the two
    kinds.check_all_is_read()
    theta = config.number("rope_local_base_freq", 1e4)
    near = make_rope(config, by_kind.get("sliding_attention"), parts.head_size, theta)
    scaling = config.get("rope_scaling") or by_kind.get("full_attention")
    far = make_rope(config, scaling, parts.head_size, config.number("rope_theta", 1e6))
    blocks = (
        _block(parts, config, n, near if window else far, window, **parts.head_norms(n))
        for n, window in enumerate(windows)
    )
    return _model(parts, config, blocks, logit_cap=0)


def _parts(config: Config) -> Parts:
    config.get("hidden_act")  # Gemma's code reads hidden_activation alone
    return Parts(config, 4, 256, activation=("hidden_activation", "gelu_pytorch_tanh"), offset=1.0)


def _block(
    parts: Parts, config: Config, layer: int, rope: Rope, window: float, **changes: Any
) -> Block:
    mixer = parts.attention(layer, rope, window, config.get("attention_bias"))
    return Block(
        parts.norm(layer, "input_layernorm"),
        replace(mixer, scale=config.number("query_pre_attn_scalar", 256) ** -0.5, **changes),
        parts.norm(layer, "pre_feedforward_layernorm"),
        parts.feed_forward(layer),
        after_mixer=parts.norm(layer, "post_attention_layernorm"),
        after_feed_forward=parts.norm(layer, "post_feedforward_layernorm"),
    )


def _model(parts: Parts, config: Config, blocks: Iterable[Block], logit_cap: float) -> Description:
    cap = config.optional("final_logit_softcapping", logit_cap)
    return parts.model(blocks, is_tied=True, embedding_scale=parts.width**0.5, logit_cap=cap)
