"""Writes a checkpoint of a real model's shape, with random weights, to measure speed on.

python benchmarks/random_model.py qwen3.5-4b FOLDER
"""

import argparse
import itertools
import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from intel_spec.models.families import describe
from intel_spec.models.readers.safetensors import tensor_shapes

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_USUAL = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "dtype": "bfloat16"}
_QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
}
SHAPES = {
    "qwen3.5-4b": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "tie_word_embeddings": True,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
    },
    "qwen3-4b": _QWEN3_4B,
    # A dozen of its 48 layers.
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 12,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
    },
}
SHAPES |= {
    "nemotron-3-nano-4b": {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "vocab_size": 131072,
        "hidden_size": 3136,
        "intermediate_size": 12544,
        "num_hidden_layers": 42,
        "hybrid_override_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mamba_num_heads": 96,
        "mamba_head_dim": 80,
        "n_groups": 8,
        "ssm_state_size": 128,
        "conv_kernel": 4,
        "layer_norm_epsilon": 1e-5,
    },
    # Six of its 47 layers.
    "glm-4.7-flash": {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 6,
        "first_k_dense_replace": 1,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
    },
    # A dozen of its 48 layers.
    "gemma-4-12b": {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "model_type": "gemma4_unified_text",
        "vocab_size": 262144,
        "tie_word_embeddings": True,
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 12,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
    },
}
_SDAR = _QWEN3_4B | {"model_type": "sdar", "num_hidden_layers": 28, "num_attention_heads": 16}
SHAPES |= {
    "sdar-1.7b": _SDAR | {"hidden_size": 2048, "intermediate_size": 6144},
    # No SDAR is this small.
    "sdar-draft": _SDAR | {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8},
    "pipo-4b": SHAPES["qwen3.5-4b"] | {"compressor_type": "mlp"},
}
_STILL_KEY_SIZE = SHAPES["glm-4.7-flash"]["qk_nope_head_dim"]
_POOL = (1 << 24) + 43  # weights that are drawn. No row's length divides it


def draw(name: str, shape: tuple[int, ...], pool: torch.Tensor) -> dict[str, torch.Tensor]:
    """Embeddings outweigh what the layers add, so each token picks experts of its own."""
    if len(shape) == 1:
        return {name: torch.ones(shape, dtype=pool.dtype)}
    count = math.prod(shape)
    values = pool.roll(int(torch.randint(_POOL, ()))).repeat(-(-count // _POOL))[:count].view(shape)
    if ".k_b_proj." in name:  # which a checkpoint holds with the next one
        return {}
    if ".v_b_proj." in name:
        rows = shape[0] * (shape[1] + _STILL_KEY_SIZE)
        return draw(name.replace("v_b_proj", "kv_b_proj"), (rows, shape[2]), pool)
    if ".experts." in name:
        return {name.replace(".experts.", f".experts.{n}."): each for n, each in enumerate(values)}
    return {name: values * 100 if "embed_tokens" in name else values}


def write_tokenizer(folder: Path, size: int) -> None:
    """llama.cpp's converter cuts some models' embeddings to their tokenizer, so it is filled up."""
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    whole = json.loads((file := folder / "tokenizer.json").read_bytes())
    tokens = whole["model"]["vocab"]
    tokens |= {f"<unused{n}>": n for n in range(len(tokens), size)}
    file.write_text(json.dumps(whole), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    config, folder, places = _USUAL | SHAPES[arguments.shape], arguments.folder, {}
    write_tokenizer(folder, config["vocab_size"])
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    torch.manual_seed(0)
    pool, shapes = (
        (0.01 * torch.randn(_POOL)).bfloat16(),
        sorted(tensor_shapes(describe(config)).items()),
    )
    for number, (_, layer) in enumerate(
        itertools.groupby(shapes, lambda each: each[0].split(".")[:3])
    ):
        tensors = {n: values.clone() for each in layer for n, values in draw(*each, pool).items()}
        save_file(tensors, folder / (file := f"model-{number:05}.safetensors"))
        places |= dict.fromkeys(tensors, file)
    index = json.dumps({"metadata": {}, "weight_map": places})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")


if __name__ == "__main__":
    main()
