"""gpt-oss, which has experts, attention sinks and a window in every other layer."""

from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import make_rope
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Limited

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Config) -> Description:
    config.ignore("experts_per_token|initial_context_length")
    quantization = config.get("quantization_config") or {"quant_method": "mxfp4"}
    if not isinstance(quantization, dict) or quantization.get("quant_method") != "mxfp4":
        raise config.unknown("quantization_config")
    parts = Parts(config, 8, 64, epsilon=("rms_norm_eps", 1e-5))
    scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
    theta = config.number("rope_theta", 150_000)
    rope = make_rope(config, scaling or parameters or _YARN, parts.head_size, theta)
    windows = parts.windows(
        config.optional("sliding_window", 128), (n % 2 == 0 for n in parts.layers)
    )
    activation = Limited(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7))

    def block(layer: int) -> Block:
        mixer = parts.attention(layer, rope, windows[layer], config.get("attention_bias", True))
        experts = parts.experts(layer, parts.inner, True, ("mlp.router", "mlp.experts"))
        return parts.block(
            layer,
            replace(mixer, sinks=parts.vector(layer, "self_attn.sinks", parts.heads)),
            replace(experts, each=replace(experts.each, activation=activation)),
        )

    return parts.model(map(block, parts.layers))
