"""LFM2 and LFM2.5, in which most layers are short convolutions."""

from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.attention import Attention, Rope
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.convolution import Convolution, ShortConvolution
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import FeedForward


def lfm2(config: Config) -> Description:
    config.ignore(
        r".*_init(_scale)?|block_(dim|norm_eps|use_swiglu)|conv_dim.*|num_heads|use_pos_enc|theta"
    )
    inner = _inner_size(config)
    parts = Parts(config, 8, epsilon=("norm_eps", 1e-5), inner=inner)
    rope, attending = read_rope(config, parts.head_size, 1e6), config.get("full_attn_idxs")
    usual = (isinstance(attending, list) and n not in attending for n in parts.layers)
    convolves = parts.are_of_kind("conv", usual)

    def block(layer: int) -> Block:
        convolution, attention = _convolution(config, parts, layer), _attention(parts, layer, rope)
        gate, up = (parts.linear(layer, f"feed_forward.w{n}", parts.width, inner) for n in (1, 3))
        down = parts.linear(layer, "feed_forward.w2", inner, parts.width)
        return Block(
            parts.norm(layer, "operator_norm"),
            convolution if convolves[layer] else attention,
            parts.norm(layer, "ffn_norm"),
            FeedForward(gate, up, down, "silu"),
        )

    model = parts.model(map(block, parts.layers), is_tied=config.get("tie_embedding", True))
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


def _convolution(config: Config, parts: Parts, layer: int) -> ShortConvolution:
    width, bias = parts.width, config.get("conv_bias")
    joined = parts.linear(layer, "conv.in_proj", width, 3 * width, bias)
    before, after, value = (
        replace(joined, part=range(n * width, (n + 1) * width)) for n in range(3)
    )
    convolution = Convolution(
        parts.vector(layer, "conv.conv.weight", width, 1, config.size("conv_L_cache", 3)),
        parts.vector(layer, "conv.conv.bias", width) if bias else None,
    )
    output = parts.linear(layer, "conv.out_proj", width, width, bias)
    return ShortConvolution(before, after, value, convolution, output)
