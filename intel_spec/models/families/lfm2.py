"""LFM2 and LFM2.5, in which most layers are short convolutions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.attention import Attention, Rope
from intel_spec.models.layers.block import Block, Mixer
from intel_spec.models.layers.convolution import Convolution, ShortConvolution
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import FeedForward


def lfm2(config: Config) -> Description:
    parts = Parts(config, 8, epsilon=("norm_eps", 1e-5), inner=(inner := _inner_size(config)))
    parts.inner = inner  # which intermediate_size gives only before it is adjusted
    return lfm_model(config, parts, _blocks(config, parts))


def lfm2_moe(config: Config) -> Description:
    parts = Parts(config, 8, epsilon=("norm_eps", 1e-5))
    inner, dense = config.size("moe_intermediate_size"), config.optional("num_dense_layers", 2)

    def with_experts(layer: int, block: Block) -> Block:
        experts = parts.experts(layer, inner, names=("feed_forward.gate", "feed_forward.experts"))
        experts = parts.routed_by_sigmoid(experts, f"model.layers.{layer}.feed_forward.expert_bias")
        if not config.get("use_expert_bias", True):
            experts = replace(experts, preferences=None)
        return block if layer < dense else replace(block, feed_forward=experts)

    return lfm_model(config, parts, map(with_experts, parts.layers, _blocks(config, parts)))


def _blocks(config: Config, parts: Parts) -> Iterator[Block]:
    config.ignore(
        r".*_init(_scale)?|block_(dim|norm_eps|use_swiglu)|conv_dim.*|num_heads|use_pos_enc|theta"
    )
    rope, attending = read_rope(config, parts.head_size, 1e6), config.get("full_attn_idxs")
    usual = (isinstance(attending, list) and n not in attending for n in parts.layers)
    for layer, convolves in enumerate(parts.are_of_kind("conv", usual)):
        convolution = short_convolution(config, parts, layer, 3)
        yield lfm_block(parts, layer, convolution if convolves else _attention(parts, layer, rope))


def lfm_block(parts: Parts, layer: int, mixer: Mixer) -> Block:
    gate, up = (parts.linear(layer, f"feed_forward.w{n}", parts.width, parts.inner) for n in (1, 3))
    down = parts.linear(layer, "feed_forward.w2", parts.inner, parts.width)
    norms = parts.norm(layer, "operator_norm"), parts.norm(layer, "ffn_norm")
    return Block(norms[0], mixer, norms[1], FeedForward(gate, up, down, "silu"))


def lfm_model(config: Config, parts: Parts, blocks: Iterable[Block]) -> Description:
    model = parts.model(blocks, is_tied=config.get("tie_embedding", True))
    return replace(model, final_norm=replace(model.final_norm, name="model.embedding_norm"))


def _inner_size(config: Config) -> int:
    size = config.size("block_ff_dim", config.get("intermediate_size"))
    step, factor = (
        config.size("block_multiple_of", 256),
        config.optional("block_ffn_dim_multiplier", 1),
    )
    if not config.get("block_auto_adjust_ff_dim", True):
        return size
    size = int(2 * size / 3)
    return -(-int(factor * size) // step) * step if factor else size


def _attention(parts: Parts, layer: int, rope: Rope) -> Attention:
    mixer = parts.attention(layer, rope)
    return replace(
        mixer,
        output=parts.linear(layer, "self_attn.out_proj", mixer.output.inputs, parts.width),
        query_norm=parts.norm(layer, "self_attn.q_layernorm", parts.head_size),
        key_norm=parts.norm(layer, "self_attn.k_layernorm", parts.head_size),
    )


def short_convolution(config: Config, parts: Parts, layer: int, taps: int) -> ShortConvolution:
    width, bias = parts.width, config.get("conv_bias")
    joined = parts.linear(layer, "conv.in_proj", width, 3 * width, bias)
    before, after, value = (
        replace(joined, part=range(n * width, (n + 1) * width)) for n in range(3)
    )
    convolution = Convolution(
        parts.vector(layer, "conv.conv.weight", width, 1, config.size("conv_L_cache", taps)),
        parts.vector(layer, "conv.conv.bias", width) if bias else None,
    )
    output = parts.linear(layer, "conv.out_proj", width, width, bias)
    return ShortConvolution(before, after, value, convolution, output)
