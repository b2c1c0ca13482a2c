"""Tiny GGUF files of dense models and of their encoders, as llama.cpp's converter writes them."""

import gguf
import numpy as np
import torch

from support.gguf_files import Kind, finish, interleaved
from support.tiny import byte_tokenizer, tiny_model

USUAL = {
    "block_count": 2,
    "context_length": 512,
    "embedding_length": 128,
    "feed_forward_length": 256,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-6,
}
_FACTORS = {
    "short_factor": [1 + n / 8 for n in range(8)],
    "long_factor": [1.0 + n for n in range(8)],
}
_GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 48, "final_logit_softcapping": 3.0}
_GEMMA_KEYS = {
    "attention.key_length": 48,
    "attention.sliding_window": 8,
    "final_logit_softcapping": 3.0,
}
# Each has its config in transformers, and its keys.
DENSE = {
    "smollm3": (
        {"no_rope_layers": [0, 1]},
        {"attention.rope_pattern": [False, True], "rope.freq_base": 2e6},
    ),
    "granite": (
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
        | {"attention_bias": True, "mlp_bias": True},
        {"attention.scale": 0.1, "embedding_scale": 3.0, "residual_scale": 0.4, "logit_scale": 2.0},
    ),
    "phi3": (
        {"original_max_position_embeddings": 32, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-6}
        | {"rope_scaling": {"rope_type": "longrope", **_FACTORS}},
        {"rope.scaling.original_context_length": 32, "rope.scaling.attn_factor": 1.8**0.5}
        | {"rope.dimension_count": 16, "attention.sliding_window": 0},
    ),
    "starcoder2": ({}, {"attention.layer_norm_epsilon": 1e-5}),
    "gemma2": (
        _GEMMA | {"attn_logit_softcapping": 2.0},
        _GEMMA_KEYS | {"attn_logit_softcapping": 2.0},
    ),
    "gemma3": (
        _GEMMA
        | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        _GEMMA_KEYS
        | {"attention.sliding_window_pattern": 2, "rope.freq_base": 1e6}
        | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
}


def text_keys(architecture, own=(), tokenizer=None):
    tokenizer = tokenizer or byte_tokenizer()
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    return {f"{architecture}.{name}": value for name, value in (USUAL | dict(own)).items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*tokens[:-1], "ab"],
        "tokenizer.ggml.token_type": [
            1 + 2 * (each in tokenizer.added_tokens_encoder) for each in tokens
        ],
        "tokenizer.ggml.merges": ["a b"],
    }


def write(file, architecture, keys, tensors):
    """The matrices become Q8_0."""
    writer = gguf.GGUFWriter(file, architecture)
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        kind = Kind.Q8_0 if values.ndim == 2 and not values.shape[1] % 32 else Kind.F32
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    finish(writer)


@torch.no_grad()
def rounded(model):
    """Gives the matrices values that Q8_0 holds, so that writing them changes none."""
    for name, weight in model.named_parameters():
        is_turned = model.config.model_type == "gpt_oss" and weight.ndim == 3
        rows = weight.mT if is_turned else weight
        if rows.ndim > 1 and not (rows.shape[-1] % 32 or name.endswith("bias")):
            values = gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), Kind.Q8_0), Kind.Q8_0)
            rows.copy_(torch.tensor(values))
    return model


def text_tensors(architecture, weights):
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2), {}
    for name, weight in weights:
        values, heads = weight.detach().numpy(), {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2])
        if heads and architecture in ("llama", "granite", "smollm3"):
            values = interleaved(values, heads)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        tensors[names.get_name(name, (".weight", ".bias"))] = values
    return tensors


def save_dense(file, architecture):
    """Returns the model in transformers. Granite's is written as with --fuse-qkv."""
    config, own = DENSE[architecture]
    model = rounded(tiny_model(architecture.replace("gemma3", "gemma3_text"), **config))
    model.set_attn_implementation("eager")
    tensors = text_tensors(architecture, model.named_parameters())
    if architecture == "phi3":
        for each in "short", "long":
            tensors[f"rope_factors_{each}.weight"] = np.float32(_FACTORS[f"{each}_factor"])
    if architecture == "granite":
        for name in [each for each in tensors if ".attn_q." in each]:
            parts = [tensors.pop(name.replace("attn_q", f"attn_{each}")) for each in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    write(file, architecture, text_keys(architecture, own), tensors)
    return model


def save_smolvlm(file, model, processor):
    weights = ((name.replace("text_model.", ""), each) for name, each in model.named_parameters())
    own = (each for each in weights if not each[0].startswith(("model.vision", "model.connector")))
    keys = text_keys("llama", tokenizer=processor.tokenizer)
    keys["tokenizer.chat_template"] = processor.chat_template
    write(file, "llama", keys, text_tensors("llama", own))


def save_mmproj(file, model, changes=(), is_older=False):
    """An older converter swapped the names of the feed-forward's matrices."""
    keys = {
        "projector_type": "idefics3",
        "has_vision_encoder": True,
        "use_gelu": True,
        "vision.projection_dim": 128,
        "vision.image_size": 16,
        "vision.preproc_image_size": 32,
        "vision.patch_size": 4,
        "vision.embedding_length": 64,
        "vision.feed_forward_length": 96,
        "vision.block_count": 2,
        "vision.attention.head_count": 2,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.projector.scale_factor": 2,
        "vision.image_mean": [0.4, 0.5, 0.6],
        "vision.image_std": [0.3, 0.25, 0.2],
    } | dict(changes)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2), {}
    for name, weight in model.named_parameters():
        if name.startswith(("model.vision", "model.connector")):
            other = name.replace("fc1", "fc2") if "fc1" in name else name.replace("fc2", "fc1")
            theirs = names.get_name(other if is_older else name, (".weight", ".bias"))
            tensors[theirs] = weight.detach().numpy()
    write(file, "clip", {f"clip.{name}": value for name, value in keys.items()}, tensors)
