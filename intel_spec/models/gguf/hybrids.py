"""What each of llama.cpp's architectures with recurrent layers adds to the shared config."""

import itertools

from intel_spec.models.gguf.architectures import (
    EXPERTS,
    PATTERN,
    WINDOW,
    Reader,
    Tensors,
    by_layer,
    far_and_near_ropes,
    granite_factors,
    kinds_of,
    routed_by_sigmoid,
)
from intel_spec.models.gguf.keys import Keys
from intel_spec.models.storage.bundle import Json


def _qwen3_5(given: Keys, config: Json, tensors: Tensors) -> Json:
    share = given.size("rope.dimension_count") / config["head_dim"]
    sections = given.each("rope.dimension_sections", [11, 11, 10])
    own = given.renamed(
        EXPERTS
        | {
            "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "ssm.state_size": "linear_key_head_dim",
            "ssm.group_count": "linear_num_key_heads",
            "ssm.time_step_rank": "linear_num_value_heads",
            "full_attention_interval": "full_attention_interval",
        }
    )
    own |= {
        "model_type": "qwen3_5_moe_text" if "num_experts" in own else "qwen3_5_text",
        "linear_value_head_dim": given.size("ssm.inner_size") // given.size("ssm.time_step_rank"),
        "rope_scaling": (config["rope_scaling"] or {})
        | {"partial_rotary_factor": share, "mrope_section": sections},
    }
    if given.get("attention.recurrent_layers"):
        own["layer_types"] = kinds_of(
            given, config, "attention.recurrent_layers", "linear_attention"
        )
    return own


def _lfm2(given: Keys, config: Json, tensors: Tensors) -> Json:
    heads = given.each("attention.head_count_kv", [1] * config["num_hidden_layers"])
    return {
        "model_type": "lfm2",
        "layer_types": ["full_attention" if each else "conv" for each in heads],
        "conv_L_cache": given.size("shortconv.l_cache", 3),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": config["rms_norm_eps"],
        "rms_norm_eps": None,
    }


def _qwen4(given: Keys, config: Json, tensors: Tensors) -> Json:
    """As in llama.cpp, its delta nets have the sigmoid gate of the one published model."""
    ratios = set(filter(None, given.array("attention.compress_ratios", [int])))
    if len(ratios) != 1:
        raise given.unknown("attention.compress_ratios")
    given.only("embedding_length_out", given.size("hyper_connection.count") * config["hidden_size"])
    sizes = {
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
    }
    own = _qwen3_5(given, config, tensors) | given.renamed(sizes)
    return (own | _ngrams(given, tensors) if given.get("ple.layers") else own) | {
        "model_type": "qwen4_moe_text" if "num_experts" in own else "qwen4_text",
        "indexer_compress_ratio": ratios.pop(),
        "output_gate_type": "sigmoid",
        "_holds_parts_apart": True,
    }


def _ngrams(given: Keys, tensors: Tensors) -> Json:
    given.ignore(r"ple\.image_token_id")
    sizes, table = (
        given.array("ple.head_vocab_sizes", [int]),
        tensors.get("per_layer_token_embd.weight"),
    )
    given.only("ple.head_offsets", [0, *itertools.accumulate(sizes[:-1])])
    if not table or len(layers := given.array("ple.layers", [int])) > 1:
        raise given.unknown("ple.layers")
    given.only("embedding_length_per_layer_input", table.shape[-1])
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * table.shape[-1],
        "ple_conv_kernel_size": given.size("ple.conv_kernel"),
        "ngram_size": given.size("ple.ngram_size"),
        "heads_per_ngram": given.size("ple.heads_per_ngram"),
        "make_ngram_vocab_size_divisible_by": table.shape[0],
        "split_ngram_parts": 1,
        "_ngram_sizes": sizes,
        "_ngram_multipliers": given.array("ple.layer_multipliers", [int]),
        "_ngram_boundary": given.get("ple.eos_token_id"),
    }


def _lfm2_moe(given: Keys, config: Json, tensors: Tensors) -> Json:
    own = _lfm2(given, config, tensors) | routed_by_sigmoid(given, normalizes=True)
    return own | {
        "model_type": "lfm2_moe",
        "num_dense_layers": int(given.optional("leading_dense_block_count")),
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in tensors),
    }


def _lfm3(given: Keys, config: Json, tensors: Tensors) -> Json:
    own, windowed = (
        _lfm2(given, config, tensors),
        kinds_of(given, config, PATTERN, "sliding_attention"),
    )
    kinds = zip(own["layer_types"], windowed, strict=True)
    own |= given.renamed(WINDOW) | far_and_near_ropes(given, config, tensors)
    return own | {
        "model_type": "lfm3",
        "layer_types": [first if first == "conv" else second for first, second in kinds],
        "use_attention_gate": any(name.endswith(".attn_gate.weight") for name in tensors),
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in tensors,
    }


def _attends(given: Keys, config: Json) -> list[bool]:
    """Says of each layer whether it has attention, which in these hybrids has no positions."""
    given.only("rope.scaling.finetuned", False)
    heads = by_layer(given, "attention.head_count_kv", config["num_hidden_layers"])
    return list(map(bool, heads))


def _nemotron_h(given: Keys, config: Json, tensors: Tensors) -> Json:
    given.ignore(r"rope\..*|expert_(shared_)?count")
    own = routed_by_sigmoid(given) if given.get("expert_feed_forward_length") else {}
    widths = by_layer(given, "feed_forward_length", config["num_hidden_layers"])
    letters = (
        ("E" if own else "-") if width else "*" if attends else "M"
        for width, attends in zip(widths, _attends(given, config), strict=True)
    )
    sizes = {
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "ssm.conv_kernel": "conv_kernel",
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
    }
    return (
        own
        | given.renamed(sizes)
        | {
            "model_type": "nemotron_h",
            "hybrid_override_pattern": "".join(letters),
            "mamba_head_dim": given.size("ssm.inner_size") // given.size("ssm.time_step_rank"),
            "layer_norm_epsilon": config["rms_norm_eps"],
            "use_bias": any(name.endswith(".ssm_in.bias") for name in tensors),
            "use_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
        }
    )


def _granite_hybrid(given: Keys, config: Json, tensors: Tensors) -> Json:
    sizes = {
        "expert_used_count": "num_experts_per_tok",
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.state_size": "mamba_d_state",
        "ssm.group_count": "mamba_n_groups",
        "ssm.time_step_rank": "mamba_n_heads",
    }
    shared = given.size("expert_shared_feed_forward_length", config["intermediate_size"])
    return (
        granite_factors(given, config)
        | given.renamed(sizes)
        | {
            "model_type": "granitemoehybrid",
            "layer_types": ["attention" if each else "mamba" for each in _attends(given, config)],
            "num_local_experts": int(given.optional("expert_count")),
            "shared_intermediate_size": shared,
            "mamba_expand": given.size("ssm.inner_size") // config["hidden_size"],
            "mamba_proj_bias": any(name.endswith(".ssm_in.bias") for name in tensors),
            "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
            "_holds_parts_apart": True,
        }
    )


BY_NAME: dict[str, Reader] = {
    # Once its matrices are apart, Qwen3-Next is Qwen3.5.
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen3next"], _qwen3_5),
    "qwen4exp": _qwen4,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "lfm3": _lfm3,
    **dict.fromkeys(["nemotron_h", "nemotron_h_moe"], _nemotron_h),
    "granitehybrid": _granite_hybrid,
}
