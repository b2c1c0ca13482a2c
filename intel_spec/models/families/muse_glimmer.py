"""Muse Glimmer, whose embeddings, queries and keys pass through norms that have no weights."""

from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.rope import read_rope
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.description import Description


def muse_glimmer(config: Config) -> Description:
    """Of each layer's own theta, transformers reads only whether it is 0."""
    parts = Parts(config, 2, 128, ("rms_norm_eps", 1e-5), ("hidden_activation", "silu"), offset=1.0)
    usual = [(len(parts.layers) - 1 - n) % 4 > 0 for n in parts.layers]
    windows = parts.windows(config.optional("sliding_window", 2048), usual)
    rope, turns = read_rope(config, parts.head_size), config.each("layer_rope_theta", usual)
    if len({*map(str, filter(None, turns))}) > 1:
        raise config.unknown("layer_rope_theta")
    late_epsilon = config.number("post_norm_eps", 1e-8)

    def block(layer: int) -> Block:
        own_rope, bias = rope if turns[layer] else None, config.get("attention_bias")
        mixer = parts.attention(layer, own_rope, windows[layer], bias)
        bare = replace(parts.norm(layer, "self_attn.qk_norm", parts.head_size), has_weights=False)
        mixer = replace(
            mixer,
            scale=mixer.scale * config.number("qk_scale_factor", 3.87),
            gate=parts.linear(layer, "self_attn.gate_proj", parts.width, mixer.query.rows),
            query_norm=bare,
            key_norm=bare,
        )
        mixer = (
            replace(mixer, **parts.head_norms(layer)) if config.get("_has_head_norms") else mixer
        )
        before = [parts.norm(layer, f"{n}_layernorm") for n in ("input", "pre_feedforward")]
        after = [parts.norm(layer, f"post_{n}_layernorm") for n in ("attention", "feedforward")]
        after = [replace(each, epsilon=late_epsilon) for each in after]
        return Block(before[0], mixer, before[1], parts.feed_forward(layer), after[0], after[1])

    model = parts.model(
        map(block, parts.layers),
        logit_scale=config.number("output_multiplier", 26**-0.5),
        logit_cap=config.number("final_logit_softcapping", 20.0),
    )
    final = replace(model.final_norm, offset=0.0)
    first = replace(final, name="model.embed_tokens.embed_norm", has_weights=False)
    return replace(model, final_norm=final, embedding_norm=first)
