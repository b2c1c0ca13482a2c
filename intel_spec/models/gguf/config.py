"""Turns a GGUF file's metadata into the config that its checkpoint had."""

from collections.abc import Mapping

from intel_spec.models.bundle import Json
from intel_spec.models.families.config import Config, UndescribedError
from intel_spec.models.gguf.file import GgufTensor

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # llama.cpp calls Mistral and SmolLM2 llama too
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}


def config_of(metadata: Json, tensors: Mapping[str, GgufTensor]) -> Json:
    if (kind := metadata.get("general.architecture")) not in ARCHITECTURES:
        raise UndescribedError(f"its architecture is {kind}, and not {' or '.join(ARCHITECTURES)}")
    entries = {k.partition(".")[2]: v for k, v in metadata.items() if k.startswith(f"{kind}.")}
    given = Config(entries, "metadata")
    config: Json = {theirs: given.size(name, most=2**31) for name, theirs in _SIZES.items()}
    heads = config["num_attention_heads"]
    head_size = given.size("attention.key_length", config["hidden_size"] // heads)
    for name in "attention.value_length", "rope.dimension_count":
        given.only(name, head_size)
    given.get("vocab_size")
    config |= {
        "model_type": kind,
        "num_key_value_heads": given.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": given.number("attention.layer_norm_rms_epsilon"),
        "vocab_size": tensors["token_embd.weight"].shape[0]
        if "token_embd.weight" in tensors
        else 1,
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_theta": given.number("rope.freq_base", 10_000.0),
        "rope_scaling": _rope_scaling(given, tensors),
        "dtype": "float16",
    }
    if kind != "qwen2":
        config["attention_bias"] = "blk.0.attn_q.bias" in tensors
    given.check_all_is_read()
    return config


def _rope_scaling(given: Config, tensors: Mapping[str, GgufTensor]) -> Json | None:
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
    return scaling
