"""Turns a GGUF file's metadata into the config that its checkpoint had."""

from collections.abc import Callable, Mapping
from typing import Any

from intel_spec.models.families.config import Config, UndescribedError
from intel_spec.models.gguf.file import GgufTensor
from intel_spec.models.storage.bundle import Json

Tensors = Mapping[str, GgufTensor]

_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
# Each of these is taken over if the file has it.
_OPTIONAL = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "full_attention_interval": "full_attention_interval",
    "shortconv.l_cache": "conv_L_cache",
    "attention.shared_kv_layers": "num_kv_shared_layers",
}


def config_of(metadata: Json, tensors: Tensors) -> Json:
    if (kind := str(metadata.get("general.architecture"))) not in _ARCHITECTURES:
        raise UndescribedError(
            f"its architecture is {kind}, and not one of {', '.join(_ARCHITECTURES)}"
        )
    entries = {k.partition(".")[2]: v for k, v in metadata.items() if k.startswith(f"{kind}.")}
    given = Config(entries, "metadata")
    config: Json = {theirs: given.size(name, most=2**31) for name, theirs in _SIZES.items()}
    config |= {theirs: given.get(name) for name, theirs in _OPTIONAL.items() if given.get(name)}
    heads = config["num_attention_heads"]
    head_size = given.size("attention.key_length", config["hidden_size"] // heads)
    given.only("attention.value_length", head_size)
    given.get("vocab_size")
    embedding = tensors.get("token_embd.weight")
    config |= {
        "num_hidden_layers": given.size("block_count", most=1024)
        - int(given.optional("nextn_predict_layers")),
        "intermediate_size": _first(given, "feed_forward_length"),
        "num_key_value_heads": _first(given, "attention.head_count_kv") or heads,
        "head_dim": head_size,
        "rms_norm_eps": given.number("attention.layer_norm_rms_epsilon"),
        "vocab_size": embedding.shape[0] if embedding else 1,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith(".attn_q.bias") for name in tensors),
        "rope_theta": given.number("rope.freq_base", 10_000.0),
        "rope_scaling": _rope_scaling(given, tensors),
        "dtype": "float16",
    }
    if not kind.startswith("qwen35"):
        given.only("rope.dimension_count", head_size)
    config |= _ARCHITECTURES[kind](given, config, tensors)
    given.check_all_is_read()
    return {name: value for name, value in config.items() if value is not None}


def _llama(given: Config, config: Json, tensors: Tensors) -> Json:
    """llama.cpp calls Mistral, Mixtral and SmolLM2 so too."""
    if count := config.get("num_experts"):
        return {"model_type": "mixtral", "num_local_experts": count}
    return {"model_type": "llama"}


def _qwen3_5(given: Config, config: Json, tensors: Tensors) -> Json:
    share = given.size("rope.dimension_count") / config["head_dim"]
    sections = given.each("rope.dimension_sections", [11, 11, 10])
    own = {
        "model_type": "qwen3_5_moe_text" if "num_experts" in config else "qwen3_5_text",
        "linear_value_head_dim": given.size("ssm.inner_size") // given.size("ssm.time_step_rank"),
        "rope_scaling": (config["rope_scaling"] or {})
        | {"partial_rotary_factor": share, "mrope_section": sections},
    }
    if any(".nextn.eh_proj." in name for name in tensors):
        own["mtp_num_hidden_layers"] = 1
    if given.get("attention.recurrent_layers"):
        own["layer_types"] = _kinds(given, config, "attention.recurrent_layers", "linear_attention")
    return own


def _lfm2(given: Config, config: Json, tensors: Tensors) -> Json:
    heads = given.each("attention.head_count_kv", [1] * config["num_hidden_layers"])
    return {
        "model_type": "lfm2",
        "layer_types": ["full_attention" if each else "conv" for each in heads],
        "block_auto_adjust_ff_dim": False,
        "norm_eps": config["rms_norm_eps"],
        "rms_norm_eps": None,
    }


def _gpt_oss(given: Config, config: Json, tensors: Tensors) -> Json:
    """Older files do not say that its YaRN is not truncated."""
    return {
        "model_type": "gpt_oss",
        "num_local_experts": config.get("num_experts"),
        "moe_intermediate_size": None,
        "rope_scaling": {"truncate": False} | scaling
        if (scaling := config["rope_scaling"])
        else {"rope_type": "default"},
    }


def _gemma4(given: Config, config: Json, tensors: Tensors) -> Json:
    """The usual entries are those of its layers with full attention."""
    kinds = _kinds(given, config, "attention.sliding_window_pattern", "sliding_attention")
    size = given.size("attention.key_length_swa")
    for name in "attention.value_length_swa", "rope.dimension_count_swa":
        given.only(name, size)
    if "full_attention" not in kinds or "rope_freqs.weight" not in tensors:
        raise given.unknown("attention.sliding_window_pattern")
    full, turns = kinds.index("full_attention"), tensors["rope_freqs.weight"].floats() == 1
    widths, heads = (
        _by_layer(given, name, len(kinds))
        for name in ("feed_forward_length", "attention.head_count_kv")
    )
    far = {
        "rope_type": "proportional",
        "partial_rotary_factor": float(turns.mean()),
        "rope_theta": config["rope_theta"],
    }
    near = {"rope_type": "default", "rope_theta": given.number("rope.freq_base_swa", 1e4)}
    return {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "head_dim": size,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in tensors,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": given.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "num_experts" in config,
        "top_k_experts": config.get("num_experts_per_tok"),
        "rope_parameters": {"full_attention": far, "sliding_attention": near},
        **dict.fromkeys(["rope_theta", "rope_scaling", "num_experts_per_tok"]),
    }


_ARCHITECTURES: dict[str, Callable[[Config, Json, Tensors], Json]] = {
    "llama": _llama,
    "qwen2": lambda *_: {"model_type": "qwen2", "attention_bias": None},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen3moe": lambda *_: {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "lfm2": _lfm2,
    "gpt-oss": _gpt_oss,
    "gemma4": _gemma4,
}


def _by_layer(given: Config, name: str, depth: int) -> list[Any]:
    """An entry is a list only if its layers differ."""
    value = given.get(name)
    return given.each(name, [0] * depth) if isinstance(value, list) else [value] * depth


def _first(given: Config, name: str) -> Any:
    value = given.get(name)
    return next(filter(None, value), None) if isinstance(value, list) else value


def _kinds(given: Config, config: Json, name: str, kind: str) -> list[str]:
    flags = given.each(name, [False] * config["num_hidden_layers"])
    return [kind if each else "full_attention" for each in flags]


def _rope_scaling(given: Config, tensors: Tensors) -> Json | None:
    if divisors := tensors.get("rope_freqs.weight"):  # how Llama 3's scaling is stored
        factors = divisors.floats().reshape(-1).tolist()
        by_pair = {"short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
        return {"rope_type": "longrope", **by_pair}
    given.only("rope.scaling.type", "none", "linear", "yarn")
    if (kind := given.get("rope.scaling.type")) in (None, "none"):
        return None
    scaling = {"rope_type": kind, "factor": given.number("rope.scaling.factor")}
    if kind == "yarn":
        original = given.size("rope.scaling.original_context_length", most=2**31)
        scaling["original_max_position_embeddings"] = original
        others = {
            n: given.get(f"rope.scaling.yarn_{n}") for n in ("beta_fast", "beta_slow", "truncate")
        }
        others["attn_factor"] = given.get("rope.scaling.attn_factor")
        scaling |= {name: value for name, value in others.items() if value is not None}
    return scaling
