"""GLM-4.7-Flash, which has DeepSeek's latent attention and its experts."""

from dataclasses import replace

import numpy as np

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.latent_attention import LatentAttention
from intel_spec.models.layers.weights import Linear, Norm

_INNER_EPSILON = 1e-6  # whatever the config says, as in transformers


def glm4_moe_lite(config: Config) -> Description:
    config.ignore("num_nextn_predict_layers|mtp_num_hidden_layers|qk_head_dim")
    parts = Parts(config, epsilon=("rms_norm_eps", 1e-5))
    inner, first = config.size("moe_intermediate_size"), config.get("first_k_dense_replace", 1)
    config.only("first_k_dense_replace", *range(len(parts.layers) + 1))
    usual = ["dense" if n < (first or 0) else "sparse" for n in parts.layers]
    shared = inner * config.size("n_shared_experts", 1)

    def block(layer: int, kind: str) -> Block:
        experts = replace(
            parts.routed_by_sigmoid(parts.experts(layer, inner)),
            share_scale=config.number("routed_scaling_factor", 1.8),
            shared=parts.feed_forward(layer, module="mlp.shared_experts", inner=shared),
        )
        mixer = _attention(config, parts, layer)
        return parts.block(layer, mixer, experts if kind == "sparse" else None)

    return parts.model(map(block, parts.layers, config.each("mlp_layer_types", usual)))


def _attention(config: Config, parts: Parts, layer: int) -> LatentAttention:
    turning, still = config.size("qk_rope_head_dim", 64), config.size("qk_nope_head_dim", 192)
    latent, size = config.size("kv_lora_rank", 512), config.size("v_head_dim", 256)
    rank, bias = int(config.optional("q_lora_rank", 768)), config.get("attention_bias")
    rope = read_rope(config, turning)
    for name in "rope_scaling", "rope_parameters":
        if config.get(name) and (rope.factor != 1 or "mscale" in str(config.get(name))):
            raise config.unknown(name)

    def linear(name: str, inputs: int, rows: int, bias: object = False) -> Linear:
        return parts.linear(layer, f"self_attn.{name}", inputs, rows, bias)

    def norm(name: str, size: int) -> Norm:
        return replace(parts.norm(layer, f"self_attn.{name}", size), epsilon=_INNER_EPSILON)

    # Neighbours turn together there, and halves do here. So the rows are taken in that order.
    order = np.arange(turning)
    order = order.reshape(-1, 2).T.ravel() if config.get("rope_interleave", True) else order
    rows = np.arange(parts.heads * (still + turning)).reshape(parts.heads, -1)
    queries = linear("q_b_proj" if rank else "q_proj", rank or parts.width, rows.size)
    both = linear("kv_a_proj_with_mqa", parts.width, latent + turning, bias)
    return LatentAttention(
        replace(queries, part=tuple(rows[:, still + order].ravel().tolist())),
        replace(both, part=tuple((latent + order).tolist())),
        replace(both, part=range(latent)),
        linear("o_proj", parts.heads * size, parts.width, bias),
        turning + latent,
        (still + turning) ** -0.5,
        rope,
        value_norm=norm("kv_a_layernorm", latent),
        bottleneck=linear("q_a_proj", parts.width, rank, bias) if rank else None,
        bottleneck_norm=norm("q_a_layernorm", rank) if rank else None,
        still_query=replace(queries, part=tuple(rows[:, :still].ravel().tolist())),
        into_latent=replace(linear("k_b_proj", still, latent), stack=(parts.heads,)),
        out_of_latent=replace(linear("v_b_proj", latent, size), stack=(parts.heads,)),
    )
