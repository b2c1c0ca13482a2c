"""Phi-3 and Phi-4, whose checkpoints join the matrices that read one input."""

from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description


def phi3(config: Config) -> Description:
    parts = Parts(config, epsilon=("rms_norm_eps", 1e-5))
    rope, window = read_rope(config, parts.head_size), config.optional("sliding_window")
    config.only("interpolate_factor", 1)
    config.get("full_attn_mod")  # Phi-4-mini's config has it, and its code never reads it

    def block(layer: int) -> Block:
        mixer, usual = parts.attention(layer, rope, window), parts.feed_forward(layer)
        sizes = mixer.query.rows, mixer.key.rows, mixer.value.rows
        query, key, value = parts.split(layer, "self_attn.qkv_proj", *sizes)
        gate, up = parts.split(layer, "mlp.gate_up_proj", parts.inner, parts.inner)
        mixer = replace(mixer, query=query, key=key, value=value)
        return parts.block(layer, mixer, replace(usual, gate=gate, up=up))

    return parts.model(map(block, parts.layers))
