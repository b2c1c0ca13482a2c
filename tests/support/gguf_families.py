"""Tiny GGUF files of hybrids and experts, laid out as llama.cpp's converter does."""

import gguf
import numpy as np
import torch

from support.gguf_dense import USUAL
from support.gguf_files import Kind, add_tokenizer, finish
from support.tiny import tiny_model

_EXPERTS = {"expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 96}
_DELTA_NET = {
    "attention.recurrent_layers": [True, False, True],
    "rope.freq_base": 100.0,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 256,
}
# Each has its name in transformers, and its metadata.
ARCHITECTURES = {
    "qwen3moe": ("qwen3_moe", _EXPERTS),
    "qwen35": ("qwen3_5_text", _DELTA_NET),
    "qwen35moe": (
        "qwen3_5_moe_text",
        _DELTA_NET | _EXPERTS | {"expert_shared_feed_forward_length": 64},
    ),
    "lfm2": (
        "lfm2",
        {
            "attention.head_count_kv": [0, 2, 0],
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 1e6,
            "shortconv.l_cache": 3,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        _EXPERTS
        | {
            "expert_feed_forward_length": 256,
            "attention.sliding_window": 8,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 150_000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            "feed_forward_length": [256, 256, 512, 512],
            "attention.key_length": 64,
            "attention.key_length_swa": 32,
            "attention.sliding_window": 8,
            "attention.sliding_window_pattern": [True, False, True, False],
            "attention.shared_kv_layers": 2,
            "embedding_length_per_layer_input": 32,
            "final_logit_softcapping": 3.0,
            "rope.freq_base": 1e6,
        },
    ),
}
_CYCLE = [0, 2, 1, 3]  # the value heads, as they take the two key heads in turns
_SUFFIXES = {
    "dt_bias": "dt_proj.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
}


@torch.no_grad()
def save_family(file, architecture, mtp=None):
    """Returns the model in transformers, with the weights that the file holds.

    `mtp` has the tensors of a built-in head, by their names in a checkpoint.
    """
    model_type, own = ARCHITECTURES[architecture]
    model, writer = tiny_model(model_type), gguf.GGUFWriter(file, architecture)
    usual = USUAL | {"block_count": model.config.num_hidden_layers}
    if mtp:
        usual["block_count"] += 1
        own = own | {
            "nextn_predict_layers": 1,
            "attention.recurrent_layers": [True, False, True, False],
        }
    for name, value in (usual | own).items():
        writer.add_key_value(f"{architecture}.{name}", value, gguf.GGUFValueType.get_type(value))
    add_tokenizer(writer)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, usual["block_count"]), {}
    for name, weight in *_checkpoint(model), *_after_the_blocks(mtp or {}):
        is_rounded = weight.ndim > 1 and not name.endswith(
            ("conv.weight", "conv1d.weight", "gate.weight", "router.weight", ".bias")
        )
        own_kind = (
            Kind.F32
            if not is_rounded
            else Kind.MXFP4
            if (architecture, weight.ndim) == ("gpt-oss", 3)
            else Kind.Q8_0
        )
        weight.copy_(
            torch.tensor(
                gguf.dequantize(gguf.quantize(weight.contiguous().numpy(), own_kind), own_kind)
            )
        )
        values = weight.contiguous().numpy().copy()
        if architecture.startswith("qwen35"):
            values = _as_qwen35(name, values)
        module, _, last = name.rpartition(".")
        theirs = names.get_name(f"{module}.{_SUFFIXES.get(last, last)}", (".weight", ".bias"))
        tensors[theirs or name] = (
            values.squeeze(1) if values.shape[1:2] == (1,) else values,
            own_kind,
        )
    if architecture == "qwen35":
        for joined, pair in (
            ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ):
            halves = [tensors.pop(f"blk.0.{each}.weight")[0] for each in pair]
            tensors[f"blk.0.{joined}.weight"] = np.concatenate(halves), Kind.Q8_0
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.array([1] * 8 + [1e30] * 24, np.float32), Kind.F32
    for name, (values, own_kind) in tensors.items():
        writer.add_tensor(name, gguf.quantize(values, own_kind), raw_dtype=own_kind)
    finish(writer)
    return model


def _checkpoint(model):
    """Yields views of the weights, with the gates and ups of experts apart."""
    is_gpt_oss = model.config.model_type == "gpt_oss"
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if ".experts." not in name:
            yield name, weight
            continue
        name = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
        weight = weight.mT if is_gpt_oss and weight.ndim == 3 else weight
        if "gate_up" not in name:
            yield name, weight
            continue
        halves = (weight[:, ::2], weight[:, 1::2]) if is_gpt_oss else weight.chunk(2, 1)
        yield from zip(
            (name.replace("gate_up", each) for each in ("gate", "up")), halves, strict=True
        )


def _after_the_blocks(mtp):
    own = {
        "fc": "eh_proj",
        "pre_fc_norm_embedding": "enorm",
        "pre_fc_norm_hidden": "hnorm",
        "norm": "shared_head_norm",
    }
    for name, weight in mtp.items():
        module, _, rest = name.removeprefix("mtp.").removeprefix("layers.0.").partition(".")
        yield (
            f"blk.3.nextn.{own[module]}.{rest}"
            if module in own
            else f"model.layers.3.{module}.{rest}",
            weight,
        )


def _as_qwen35(name, values):
    def cycled(rows):
        return rows.reshape(4, -1, *rows.shape[1:])[_CYCLE].reshape(rows.shape)

    if "linear_attn" not in name:
        return values + name.endswith("norm.weight")
    if "qkv" in name or "conv1d" in name:
        return np.concatenate([values[:128], cycled(values[128:])])
    if "out_proj" in name:
        return np.ascontiguousarray(cycled(values.T).T)
    if "A_log" in name:
        return cycled(-np.exp(values))
    return values if "norm" in name else cycled(values)
