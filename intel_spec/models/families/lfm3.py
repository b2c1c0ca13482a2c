"""LFM3, which adds windows, a gate for each head and norms after each half to LFM2."""

from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.lfm2 import lfm_block, lfm_model, short_convolution
from intel_spec.models.families.rope import make_rope
from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def lfm3(config: Config) -> Description:
    parts = Parts(config, 4, 128, epsilon=("norm_eps", 1e-5))
    usual = [_FULL if n % 4 == 2 else "conv" if n % 4 or not n else _SLIDING for n in parts.layers]
    kinds, ropes = config.each("layer_types", usual), config.get("rope_parameters") or _ROPES
    if not isinstance(ropes, dict) or not {*map(str, kinds)} <= {"conv", *ropes} <= {
        "conv",
        *_ROPES,
    }:
        raise config.unknown("layer_types" if isinstance(ropes, dict) else "rope_parameters")
    window, bias = config.optional("sliding_window", 256), config.get("attention_bias")
    has_gates, has_norms = (
        config.get(f"use_{n}", True) for n in ("attention_gate", "sandwich_norm")
    )

    def attention(layer: int, kind: str) -> Attention:
        rope = make_rope(config, ropes[kind], parts.head_size, 1e6)
        mixer = parts.attention(layer, rope, window if kind == _SLIDING else 0, bias)
        gate = parts.chooser(layer, "self_attn.gate_proj", parts.heads) if has_gates else None
        return replace(mixer, gate=gate, **parts.head_norms(layer))

    def block(layer: int, kind: str) -> Block:
        convolution = short_convolution(config, parts, layer, 7)
        plain = lfm_block(parts, layer, convolution if kind == "conv" else attention(layer, kind))
        norms = (parts.norm(layer, f"post_{half}_norm") for half in ("operator", "ffn"))
        normed = replace(plain, after_mixer=next(norms), after_feed_forward=next(norms))
        return normed if has_norms else plain

    return lfm_model(config, parts, map(block, parts.layers, kinds))
