"""Granite, which is Llama with four constant factors, and its hybrids with Mamba-2."""

from collections.abc import Iterable
from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.mamba import MambaSizes, mamba
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.attention import Attention, Rope
from intel_spec.models.layers.block import Block, Residual
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts, FeedForward

_SCANNING, _ATTENDING = ("mamba", "linear_attention"), ("attention", "full_attention")


def granite(config: Config) -> Description:
    parts = Parts(config)
    rope = read_rope(config, parts.head_size)
    mixers = (_attention(config, parts, n, rope) for n in parts.layers)
    return _model(config, parts, map(parts.block, parts.layers, mixers))


def granite_hybrid(config: Config) -> Description:
    config.ignore("init_method|normalization_function")
    config.only("hidden_act", "silu")
    config.only("position_embedding_type", "nope", "rope")
    parts = Parts(config)
    rope, turns = read_rope(config, parts.head_size), config.get("position_embedding_type")
    heads, inner = config.size("mamba_n_heads", 128), config.size("mamba_expand", 2) * parts.width
    config.only("mamba_d_head", "auto", inner / heads)
    sizes = MambaSizes(
        heads,
        max(1, inner // heads),
        config.size("mamba_n_groups", 1),
        config.size("mamba_d_state", 256),
        config.size("mamba_d_conv", 4),
        config.get("mamba_proj_bias"),
        config.get("mamba_conv_bias", True),
    )

    def block(layer: int, kind: str) -> Block:
        if kind not in (*_SCANNING, *_ATTENDING):
            raise config.unknown("layer_types")
        attention = _attention(config, parts, layer, rope if turns == "rope" else None)
        scanning = mamba(config, parts, layer, "mamba", sizes)
        mixer = scanning if kind in _SCANNING else attention
        return parts.block(layer, mixer, _feed_forward(config, parts, layer))

    kinds = config.each("layer_types", ["mamba"] * len(parts.layers))
    return _model(config, parts, map(block, parts.layers, kinds))


def _attention(config: Config, parts: Parts, layer: int, rope: Rope | None) -> Attention:
    mixer = parts.attention(layer, rope, bias=config.get("attention_bias"))
    return replace(mixer, scale=config.number("attention_multiplier", 1.0))


def _feed_forward(config: Config, parts: Parts, layer: int) -> FeedForward | Experts:
    inner = config.size("shared_intermediate_size", 1024)
    halves = dict.fromkeys(["shared_mlp.gate_proj", "shared_mlp.up_proj"], inner)
    gate, up = parts.joined(layer, "shared_mlp.input_linear", halves)
    down = parts.linear(layer, "shared_mlp.output_linear", inner, parts.width)
    shared = FeedForward(gate, up, down, parts.activation)
    if not config.get("num_local_experts", 8):
        config.get("num_experts_per_tok")
        return shared
    experts = parts.experts(layer, parts.inner, names=("mlp.router", "mlp.experts"))
    return replace(experts, shared=shared)


def _model(config: Config, parts: Parts, blocks: Iterable[Block]) -> Description:
    residual = Residual(config.number("residual_multiplier", 1.0))
    return parts.model(
        (replace(block, residual=residual) for block in blocks),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
