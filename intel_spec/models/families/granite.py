"""Granite, which is Llama with four constant factors."""

from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.block import Residual
from intel_spec.models.layers.description import Description


def granite(config: Config) -> Description:
    parts = Parts(config)
    rope, bias = read_rope(config, parts.head_size), config.get("attention_bias")
    scale = config.number("attention_multiplier", 1.0)
    mixers = (replace(parts.attention(n, rope, bias=bias), scale=scale) for n in parts.layers)
    residual = Residual(config.number("residual_multiplier", 1.0))
    return parts.model(
        (replace(block, residual=residual) for block in map(parts.block, parts.layers, mixers)),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
