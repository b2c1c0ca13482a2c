"""Gemma 4's text models. Late layers may read earlier ones' keys, and each its own embedding."""

import copy
from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import make_rope
from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts, FeedForward
from intel_spec.models.layers.layer_inputs import LayerInput, LayerInputs
from intel_spec.models.layers.weights import Linear

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


def gemma4_unified(config: Config) -> Description:
    """Its layers have no embeddings of their own."""
    config.only("hidden_size_per_layer_input", 0)
    return gemma4(config, usual_window=1024, usual_size=0)


def gemma4(config: Config, usual_window: int = 512, usual_size: int = 256) -> Description:
    config.only("use_bidirectional_attention", False, "vision")
    config.ignore("num_experts|top_k_experts|(moe|expert)_intermediate_size")
    parts = Parts(config, 4, 256, activation=("hidden_activation", "gelu_pytorch_tanh"))
    depth, size = len(parts.layers), int(config.optional("hidden_size_per_layer_input", usual_size))
    windows = parts.windows(
        config.optional("sliding_window", usual_window), ((n + 1) % 6 > 0 for n in parts.layers)
    )
    windows[-1] = 0  # whatever the config says, as in transformers
    owners = depth - int(config.optional("num_kv_shared_layers"))
    if set(windows[: max(owners, 0)]) != set(windows):
        raise config.unknown("num_kv_shared_layers")
    mixers = [_attention(config, parts, n, window) for n, window in enumerate(windows)]
    is_wide = bool(config.get("use_double_wide_mlp"))

    def block(layer: int) -> Block:
        mixer, shares = mixers[layer], layer >= owners
        if shares:
            source = max(n for n in range(owners) if windows[n] == mixer.window)
            own = mixer.query, mixer.output, mixer.query_norm
            mixer = replace(
                mixers[source], query=own[0], output=own[1], query_norm=own[2], source=source
            )
        dense = parts.feed_forward(layer, inner=parts.inner * (2 if shares and is_wide else 1))
        return Block(
            parts.norm(layer, "input_layernorm"),
            mixer,
            parts.norm(layer, "pre_feedforward_layernorm"),
            _experts(config, parts, layer, dense) if config.get("enable_moe_block") else dense,
            parts.norm(layer, "post_attention_layernorm"),
            parts.norm(layer, "post_feedforward_layernorm"),
            _layer_input(parts, layer, size) if size else None,
            parts.vector(layer, "layer_scalar", 1),
        )

    cap = config.optional("final_logit_softcapping")
    model = parts.model(
        map(block, parts.layers), True, embedding_scale=parts.width**0.5, logit_cap=cap
    )
    if not size:
        config.get("vocab_size_per_layer_input")
        return model
    config.only("vocab_size_per_layer_input", model.vocabulary)
    inputs = LayerInputs(
        Linear("model.embed_tokens_per_layer", depth * size, model.vocabulary),
        Linear("model.per_layer_model_projection", parts.width, depth * size),
        replace(model.final_norm, name="model.per_layer_projection_norm", size=size),
    )
    return replace(model, layer_inputs=inputs)


def _attention(config: Config, usual: Parts, layer: int, window: float) -> Attention:
    """Layers without a window have wider heads, and their keys may serve as their values."""
    parts, joins = copy.copy(usual), bool(config.get("attention_k_eq_v")) and not window
    head_size, kv_heads = (
        config.size("global_head_dim", 512),
        config.get("num_global_key_value_heads"),
    )
    by_layer = config.get("per_layer_config")
    own = (
        {}
        if window
        else {"head_dim": head_size, "num_key_value_heads": kv_heads if joins else None}
    )
    if isinstance(by_layer, dict):  # as transformers writes it from 5.10 on
        own = next((each for n, each in by_layer.items() if n.lstrip("0") == str(layer or "")), {})
    sizes = Config(own, "per_layer_config")
    parts.head_size = sizes.size("head_dim", usual.head_size, most=4096)
    parts.kv_heads = sizes.size("num_key_value_heads", usual.kv_heads)
    sizes.check_all_is_read()
    ropes = config.get("rope_parameters") or _ROPES
    if parts.heads % parts.kv_heads or not isinstance(ropes, dict) or ropes.keys() - _ROPES.keys():
        raise config.unknown(
            "num_global_key_value_heads" if parts.heads % parts.kv_heads else "rope_parameters"
        )
    given = ropes.get("sliding_attention" if window else "full_attention")
    rope = make_rope(config, given, parts.head_size, 1e4)
    mixer = parts.attention(layer, rope, window, config.get("attention_bias"))
    return replace(
        mixer,
        scale=1.0,
        value=mixer.key if joins else mixer.value,
        value_norm=replace(
            parts.norm(layer, "self_attn.v_norm", parts.head_size), has_weights=False
        ),
        **parts.head_norms(layer),
    )


def _experts(config: Config, parts: Parts, layer: int, dense: FeedForward) -> Experts:
    inner = config.size("moe_intermediate_size", config.get("expert_intermediate_size"))
    experts = parts.experts(layer, inner, False, ("router.proj", "experts"), "top_k_experts")
    return replace(
        experts,
        shared=dense,
        before_router=parts.norm(layer, "router.norm"),
        before=parts.norm(layer, "pre_feedforward_layernorm_2"),
        after=parts.norm(layer, "post_feedforward_layernorm_2"),
        after_shared=parts.norm(layer, "post_feedforward_layernorm_1"),
        router_scale=parts.width**-0.5,
        scales=parts.vector(layer, "router.per_expert_scale", experts.router.rows),
    )


def _layer_input(parts: Parts, layer: int, size: int) -> LayerInput:
    return LayerInput(
        parts.linear(layer, "per_layer_input_gate", parts.width, size),
        parts.linear(layer, "per_layer_projection", size, parts.width),
        parts.norm(layer, "post_per_layer_input_norm"),
        parts.activation,
    )
