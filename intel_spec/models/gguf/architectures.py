"""What each of llama.cpp's architectures adds to the shared config, but for the hybrids."""

from collections.abc import Callable, Mapping
from typing import Any

from intel_spec.models.families.config import UndescribedError
from intel_spec.models.gguf.file import GgufTensor
from intel_spec.models.gguf.keys import Keys
from intel_spec.models.gguf.rope import DIVISORS
from intel_spec.models.storage.bundle import Json

Tensors = Mapping[str, GgufTensor]
Reader = Callable[[Keys, Json, Tensors], Json]

EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
WINDOW = {"attention.sliding_window": "sliding_window"}
_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_SIGMOID = 2  # as a kind of gating
PATTERN = "attention.sliding_window_pattern"


def _llama(given: Keys, config: Json, tensors: Tensors) -> Json:
    """llama.cpp calls Mistral, Mixtral and SmolLM2 so too."""
    if not given.get("expert_count"):
        return {"model_type": "llama"}
    return {
        "model_type": "mixtral",
        "num_local_experts": given.size("expert_count"),
        "num_experts_per_tok": given.size("expert_used_count"),
    }


def _smollm3(given: Keys, config: Json, tensors: Tensors) -> Json:
    usual = [(n + 1) % 4 > 0 for n in range(config["num_hidden_layers"])]
    turns = given.each("attention.rope_pattern", usual)
    return {"model_type": "smollm3", "no_rope_layers": [int(bool(each)) for each in turns]}


def _granite(given: Keys, config: Json, tensors: Tensors) -> Json:
    """Granite 4's dense models keep the keys of the layers that only its hybrids have."""
    given.only("rope.scaling.finetuned", True)  # which here says whether it has positions at all
    given.ignore(r"ssm\..*|expert_shared_feed_forward_length")
    return granite_factors(given, config) | {"model_type": "granite"}


def granite_factors(given: Keys, config: Json) -> Json:
    return {
        "attention_multiplier": given.optional("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": given.optional("embedding_scale") or 1.0,
        "residual_multiplier": given.optional("residual_scale") or 1.0,
        "logits_scaling": given.number("logit_scale"),
    }


def _phi3(given: Keys, config: Json, tensors: Tensors) -> Json:
    size, scaling = config["head_dim"], config["rope_scaling"] or {}
    return given.renamed(WINDOW) | {
        "model_type": "phi3",
        "partial_rotary_factor": given.size("rope.dimension_count", size, most=size) / size,
        "original_max_position_embeddings": scaling.get("original_max_position_embeddings"),
    }


def _starcoder2(given: Keys, config: Json, tensors: Tensors) -> Json:
    """The converter drops the window, which is the same in all three sizes."""
    return {
        "model_type": "starcoder2",
        "sliding_window": given.size("attention.sliding_window", 4096),
        "norm_epsilon": config["rms_norm_eps"],
        "use_bias": config["attention_bias"],
        **dict.fromkeys(["rms_norm_eps", "attention_bias", "mlp_bias"]),
    }


def _qwen3_moe(given: Keys, config: Json, tensors: Tensors) -> Json:
    return given.renamed(EXPERTS) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _mistral3(given: Keys, config: Json, tensors: Tensors) -> Json:
    rope = {"rope_theta": config["rope_theta"]} | (config["rope_scaling"] or {})
    if below := given.optional("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": below}
    given.only("attention.temperature_length", rope.get("original_max_position_embeddings"))
    rope |= given.renamed({"attention.temperature_scale": "llama_4_scaling_beta"})
    own = {"model_type": "ministral3", "rope_parameters": rope}
    return own | dict.fromkeys(["rope_theta", "rope_scaling"])


def _muse_glimmer(given: Keys, config: Json, tensors: Tensors) -> Json:
    """The file has the factor of the queries as the weights of their norm."""
    kinds = _windowed(given, config, period=4)
    return given.renamed(WINDOW | _CAP | {"logit_scale": "output_multiplier"}) | {
        "model_type": "muse_glimmer_text",
        "layer_types": kinds,
        "layer_rope_theta": [config["rope_theta"] * (each != "full_attention") for each in kinds],
        "qk_scale_factor": 1.0,
        "_has_head_norms": True,
    }


def _deepseek2(given: Keys, config: Json, tensors: Tensors) -> Json:
    """Of these we know the ones that route as GLM-4.7-Flash does, whose files may not say so."""
    if not any(name.endswith(".exp_probs_b.bias") for name in tensors):
        raise given.unknown("expert_gating_func")
    turning, latent = given.size("rope.dimension_count"), given.size("attention.kv_lora_rank")
    given.only("attention.value_length", latent)
    return routed_by_sigmoid(given) | {
        "model_type": "glm4_moe_lite",
        "first_k_dense_replace": int(given.optional("leading_dense_block_count")),
        "n_shared_experts": given.size("expert_shared_count"),
        "q_lora_rank": int(given.optional("attention.q_lora_rank")),
        "kv_lora_rank": latent,
        "qk_rope_head_dim": turning,
        "qk_nope_head_dim": given.size("attention.key_length_mla") - turning,
        "v_head_dim": given.size("attention.value_length_mla"),
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
    }


def routed_by_sigmoid(given: Keys, normalizes: bool = False) -> Json:
    given.only("expert_gating_func", 0, _SIGMOID)
    return given.renamed(EXPERTS) | {
        "norm_topk_prob": given.get("expert_weights_norm", normalizes),
        "routed_scaling_factor": given.optional("expert_weights_scale") or 1.0,
    }


def _gpt_oss(given: Keys, config: Json, tensors: Tensors) -> Json:
    """Older files do not say that its YaRN is not truncated."""
    given.only("expert_feed_forward_length", config["intermediate_size"])
    return given.renamed(WINDOW) | {
        "model_type": "gpt_oss",
        "num_local_experts": given.size("expert_count"),
        "num_experts_per_tok": given.size("expert_used_count"),
        "rope_scaling": {"truncate": False} | scaling
        if (scaling := config["rope_scaling"])
        else {"rope_type": "default"},
    }


def _gemma2(given: Keys, config: Json, tensors: Tensors) -> Json:
    given.only("rope.freq_base_swa", config["rope_theta"])
    return {
        "model_type": "gemma2",
        "sliding_window": given.size("attention.sliding_window", 4096),
        "layer_types": _windowed(given, config, period=2),
        "query_pre_attn_scalar": _query_scalar(config, depth_of_27b=46),
        "attn_logit_softcapping": given.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": given.number("final_logit_softcapping", 30),
    }


def _gemma3(given: Keys, config: Json, tensors: Tensors) -> Json:
    own, kinds = given.renamed(WINDOW | _CAP), _windowed(given, config, period=6)
    return own | {
        "model_type": "gemma3_text",
        "layer_types": kinds if "sliding_window" in own else ["full_attention"] * len(kinds),
        "query_pre_attn_scalar": _query_scalar(config, depth_of_27b=62),
        "rope_local_base_freq": given.number("rope.freq_base_swa", 1e4),
    }


def _query_scalar(config: Json, depth_of_27b: int) -> int:
    """No file holds it. Like llama.cpp, we know the one size that differs by its depth."""
    if config["num_hidden_layers"] == depth_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def _windowed(given: Keys, config: Json, period: int) -> list[str]:
    """The pattern is a flag for each layer, or the period at whose end one has no window."""
    if isinstance(given.get(PATTERN), list):
        return kinds_of(given, config, PATTERN, "sliding_attention")
    period, layers = given.size(PATTERN, period), range(config["num_hidden_layers"])
    return ["sliding_attention" if (n + 1) % period else "full_attention" for n in layers]


def _gemma4(given: Keys, config: Json, tensors: Tensors) -> Json:
    """The usual entries are those of its layers with full attention."""
    kinds = kinds_of(given, config, PATTERN, "sliding_attention")
    size = given.size("attention.key_length_swa")
    for name in "attention.value_length_swa", "rope.dimension_count_swa":
        given.only(name, size)
    given.only("rope.scaling.attn_factor", 1)
    if "full_attention" not in kinds:
        raise given.unknown(PATTERN)
    full = kinds.index("full_attention")
    widths, heads = (
        by_layer(given, name, len(kinds))
        for name in ("feed_forward_length", "attention.head_count_kv")
    )
    shared = {"attention.shared_kv_layers": "num_kv_shared_layers"}
    own = given.renamed(EXPERTS | WINDOW | _CAP | shared | {"expert_used_count": "top_k_experts"})
    return own | {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "head_dim": size,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": not tensors.keys()
        & {f"blk.{full}.attn_{n}.weight" for n in ("v", "qkv")},
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": given.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "num_experts" in own,
        **far_and_near_ropes(given, config, tensors),
    }


def far_and_near_ropes(given: Keys, config: Json, tensors: Tensors) -> Json:
    """In the layers with no window, a huge divisor marks each pair that does not turn."""
    if DIVISORS not in tensors:
        raise UndescribedError(f"it lacks the tensor {DIVISORS}")
    far = {
        "rope_type": "proportional",
        "partial_rotary_factor": float((tensors[DIVISORS].floats() == 1).mean()),
        "rope_theta": config["rope_theta"],
    }
    near = {"rope_type": "default", "rope_theta": given.number("rope.freq_base_swa", 1e4)}
    ropes = {"full_attention": far, "sliding_attention": near}
    return {"rope_parameters": ropes, "rope_theta": None, "rope_scaling": None}


BY_NAME: dict[str, Reader] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "granite": _granite,
    "phi3": _phi3,
    "starcoder2": _starcoder2,
    "qwen2": lambda *_: {"model_type": "qwen2", "attention_bias": None},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "mistral3": _mistral3,
    "muse-glimmer": _muse_glimmer,
    "deepseek2": _deepseek2,
    "gpt-oss": _gpt_oss,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}


def by_layer(given: Keys, name: str, depth: int) -> list[Any]:
    """An entry is a list only if its layers differ."""
    value = given.get(name)
    return given.each(name, [0] * depth) if isinstance(value, list) else [value] * depth


def kinds_of(given: Keys, config: Json, name: str, kind: str) -> list[str]:
    flags = given.each(name, [False] * config["num_hidden_layers"])
    return [kind if each else "full_attention" for each in flags]
