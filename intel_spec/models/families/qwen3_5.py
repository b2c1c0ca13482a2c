"""Qwen3.5 and its successors, in which most layers are gated delta nets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.attention import Attention, Rope
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.delta_net import DeltaNet
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts, FeedForward


def qwen3_5(config: Config) -> Description:
    parts = Parts(config, 4, 256, offset=1.0)
    return hybrid_model(config, parts, parts.feed_forward)


def qwen3_5_moe(config: Config) -> Description:
    parts = Parts(config, 2, 256, inner=config.size("moe_intermediate_size", 512), offset=1.0)
    config.only("norm_topk_prob", True)
    return hybrid_model(config, parts, partial(shared_experts, config, parts))


def shared_experts(config: Config, parts: Parts, layer: int) -> Experts:
    config.only("decoder_sparse_step", 1)
    shared = config.size("shared_expert_intermediate_size", 512)
    return replace(
        parts.experts(layer, config.size("moe_intermediate_size", 512)),
        normalizes=bool(config.get("norm_topk_prob", True)),
        shared=parts.feed_forward(layer, module="mlp.shared_expert", inner=shared),
        shared_gate=parts.chooser(layer, "mlp.shared_expert_gate", 1),
    )


def hybrid_model(
    config: Config,
    parts: Parts,
    feed_forward: Callable[[int], FeedForward | Experts],
    sees: bool = True,
    full: str = "",
) -> Description:
    """`full` is another name that its config may have for the layers with attention."""
    config.ignore("mtp_.*|mamba_ssm_dtype")
    config.only("attn_output_gate", True)
    config.only("output_gate_type", "silu", "swish", *(["sigmoid"] if full else []))
    config.only("hidden_act", "silu")
    config.only("mlp_only_layers", [])
    rope = read_rope(config, parts.head_size, share=0.25, sections=[11, 11, 10] if sees else None)
    period = config.size("full_attention_interval", 4)
    usual = ((n + 1) % period > 0 for n in parts.layers)
    kinds = parts.are_of_kind("linear_attention", usual, full)
    mixers = [
        (_delta_net(config, parts, n), _attention(config, parts, n, rope)) for n in parts.layers
    ]
    return parts.model(
        parts.block(n, delta_net if kinds[n] else attention, feed_forward(n))
        for n, (delta_net, attention) in enumerate(mixers)
    )


def _attention(config: Config, parts: Parts, layer: int, rope: Rope) -> Attention:
    """Within each head, q_proj holds the query and then its gate."""
    mixer, size = parts.attention(layer, rope, bias=config.get("attention_bias")), parts.head_size
    both = replace(mixer.query, rows=2 * mixer.query.rows)
    query, gate = (
        replace(both, part=tuple(row for row in range(both.rows) if row // size % 2 == half))
        for half in (0, 1)
    )
    return replace(mixer, query=query, gate=gate, **parts.head_norms(layer))


def _delta_net(config: Config, parts: Parts, layer: int) -> DeltaNet:
    key_heads, heads = (
        config.size("linear_num_key_heads", 16),
        config.size("linear_num_value_heads", 32),
    )
    key_size, size = (config.size(f"linear_{each}_head_dim", 128) for each in ("key", "value"))
    if heads % key_heads:
        raise config.unknown("linear_num_key_heads")
    joined, taps = 2 * key_heads * key_size + heads * size, config.size("linear_conv_kernel_dim", 4)
    return DeltaNet(
        parts.linear(layer, "linear_attn.in_proj_qkv", parts.width, joined),
        parts.linear(layer, "linear_attn.in_proj_z", parts.width, heads * size),
        parts.chooser(layer, "linear_attn.in_proj_a", heads),
        parts.chooser(layer, "linear_attn.in_proj_b", heads),
        parts.vector(layer, "linear_attn.dt_bias", heads),
        replace(parts.vector(layer, "linear_attn.A_log", heads), is_logarithm=True),
        Convolution(parts.vector(layer, "linear_attn.conv1d.weight", joined, 1, taps)),
        replace(parts.norm(layer, "linear_attn.norm", size), offset=0.0),
        parts.linear(layer, "linear_attn.out_proj", heads * size, parts.width),
        key_heads,
        key_size,
        has_sigmoid_gate=config.get("output_gate_type") == "sigmoid",
    )
