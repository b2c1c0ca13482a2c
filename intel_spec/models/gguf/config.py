"""Turns a GGUF file's metadata into the config that its checkpoint had."""

from typing import Any

from intel_spec.models.families.config import UndescribedError
from intel_spec.models.gguf import architectures, hybrids
from intel_spec.models.gguf.architectures import Tensors
from intel_spec.models.gguf.keys import Keys
from intel_spec.models.gguf.rope import scaling_of
from intel_spec.models.storage.bundle import Json

ARCHITECTURES = architectures.BY_NAME | hybrids.BY_NAME
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
# With these values a key changes nothing, and any architecture may have it.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["attention.causal", "expert_weights_norm"], (True,)),
    **dict.fromkeys(["expert_count", "expert_used_count", "expert_shared_count"], (0,)),
    **dict.fromkeys(["expert_feed_forward_length", "expert_shared_feed_forward_length"], (0,)),
    **dict.fromkeys(["expert_group_count", "expert_group_used_count"], (0, 1)),
    **dict.fromkeys(["expert_gating_func", "expert_weights_scale"], (0, 1)),
    **dict.fromkeys(["leading_dense_block_count", "n_deepstack_layers", "pooling_type"], (0,)),
    **dict.fromkeys(["attention.max_alibi_bias", "attention.clamp_kqv"], (0,)),
    **dict.fromkeys(["attention.sliding_window", "use_parallel_residual"], (0,)),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"], (0,)),
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.section_order": ("tyxz",),
    "tensor_data_layout": ("Meta AI original pth",),
}


def config_of(metadata: Json, tensors: Tensors) -> Json:
    """Reads no tensor's data but that of RoPE's factors."""
    if (role := metadata.get("general.type", "model")) != "model":
        raise UndescribedError(f"its general.type is {str(role)[:60]}, so it is no whole model")
    if (kind := str(metadata.get("general.architecture"))) not in ARCHITECTURES:
        raise UndescribedError(
            f"its general.architecture is {kind[:60]}, and not one of {', '.join(ARCHITECTURES)}"
        )
    if not (embedding := tensors.get("token_embd.weight")):
        raise UndescribedError("it lacks the tensor token_embd.weight")
    given = Keys(metadata, kind)
    config: Json = {theirs: given.size(name, most=2**31) for name, theirs in _SIZES.items()}
    heads, width = config["num_attention_heads"], config["hidden_size"]
    head_size = given.size("attention.key_length", width // heads)
    is_plain = kind.startswith(("starcoder2", "nemotron_h"))
    epsilon = "layer_norm_epsilon" if is_plain else "layer_norm_rms_epsilon"
    given.ignore(r"vocab_size|attention\.layer_norm(_rms)?_epsilon")
    config |= {
        "num_hidden_layers": given.size("block_count", most=1024)
        - int(given.optional("nextn_predict_layers")),
        "intermediate_size": _first(given, "feed_forward_length"),
        "num_key_value_heads": _first(given, "attention.head_count_kv") or heads,
        "head_dim": head_size,
        "rms_norm_eps": given.number(f"attention.{epsilon}"),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(n.endswith((".attn_q.bias", ".attn_qkv.bias")) for n in tensors),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in tensors) or None,
        "rope_theta": given.number("rope.freq_base", 10_000.0),
        "rope_scaling": scaling_of(given, tensors, config["max_position_embeddings"]),
        "dtype": "float16",
    }
    if config["num_hidden_layers"] < 1:
        raise given.unknown("nextn_predict_layers")
    if any(".nextn.eh_proj." in name for name in tensors):
        config["mtp_num_hidden_layers"] = 1
    config |= ARCHITECTURES[kind](given, config, tensors)
    of_a_head = dict.fromkeys(["attention.value_length", "rope.dimension_count"], (head_size,))
    given.check_the_rest(_NEUTRAL | of_a_head | {"embedding_length_out": (0, width)})
    return {name: value for name, value in config.items() if value is not None}


def _first(given: Keys, name: str) -> int | None:
    """A key is a list only if its layers differ, and then the tensors' shapes check the others."""
    value = given.get(name)
    first = next(filter(None, value), None) if isinstance(value, list) else value
    if first and (type(first) is not int or first < 0):
        raise given.unknown(name)
    return first or None
