"""Nemotron-H, each of whose layers is only a mixer or only a feed-forward. It has no positions."""

import re
from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.mamba import MambaSizes, mamba
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts, FeedForward

_LETTERS = {"mamba": "M", "linear_attention": "M", "moe": "E", "mlp": "-"}
_LETTERS |= {"attention": "*", "full_attention": "*"}
# Its code reads none of these, or only to train.
_UNUSED = """expand|norm_eps|rms_norm_eps|rope_theta|partial_rotary_factor|num_logits_to_keep\
|rescale_prenorm_residual|residual_in_fp32|use_mamba_kernels|moe_shared_expert_overlap\
|mtp_.*|num_nextn_predict_layers|mamba_proj_bias"""
_OF_EXPERTS = r"n_(group|routed_experts|shared_experts)|topk_group|moe_.*_size|norm_topk_prob"


def nemotron_h(config: Config) -> Description:
    config.ignore(f"{_UNUSED}|{_OF_EXPERTS}|num_experts_per_tok|routed_scaling_factor|mlp_bias")
    config.only("mamba_hidden_act", "silu")
    pattern = _pattern(config)
    parts = Parts(
        config,
        8,
        128,
        ("layer_norm_epsilon", 1e-5),
        ("mlp_hidden_act", "relu2"),
        depth=len(pattern),
    )
    sizes = MambaSizes(
        config.size("mamba_num_heads", 128),
        config.size("mamba_head_dim", 64),
        config.size("n_groups", 8),
        config.size("ssm_state_size", 128),
        config.size("conv_kernel", 4),
        config.get("use_bias"),
        config.get("use_conv_bias", True),
    )
    blocks: list[Block] = []
    for layer, letter in enumerate(pattern):
        norm, scanning = parts.norm(layer, "norm"), mamba(config, parts, layer, "mixer", sizes)
        if letter in "M*":
            attention = parts.attention(layer, None, module="mixer")
            blocks.append(Block(norm, scanning if letter == "M" else attention, None, None))
        else:
            own = _experts(config, parts, layer) if letter == "E" else _dense(config, parts, layer)
            blocks[-1] = replace(blocks[-1], before_feed_forward=norm, feed_forward=own, layers=2)
    model = parts.model(blocks)
    return replace(model, final_norm=replace(model.final_norm, name="model.norm_f"))


def _pattern(config: Config) -> str:
    """Gives a letter for each layer. A feed-forward must follow a mixer, whose block it joins."""
    listed, name = config.get("layers_block_type"), "hybrid_override_pattern"
    pattern = str(config.get(name))
    if isinstance(listed, list):
        pattern = "".join(_LETTERS.get(str(each), "?") for each in listed)
    if not re.fullmatch(r"([M*][-E]?)+", pattern):
        raise config.unknown("layers_block_type" if listed else name)
    return pattern


def _dense(
    config: Config, parts: Parts, layer: int, module: str = "mixer", inner: int | None = None
) -> FeedForward:
    return replace(parts.feed_forward(layer, config.get("mlp_bias"), module, inner), gate=None)


def _experts(config: Config, parts: Parts, layer: int) -> Experts:
    config.only("moe_latent_size")
    inner, shared = (config.size(f"moe_{n}intermediate_size") for n in ("", "shared_expert_"))
    experts = parts.experts(layer, inner, names=("mixer.gate", "mixer.experts"))
    return replace(
        parts.routed_by_sigmoid(experts),
        each=replace(experts.each, gate=None),
        shared=_dense(config, parts, layer, "mixer.shared_experts", shared),
    )
