"""Tiny checkpoints of real architectures, with random weights."""

import copy
import re

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 272
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LLAMA_LIKE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_GPT2_LIKE = {"n_embd": 128, "num_hidden_layers": 2, "n_head": 4, "n_positions": 512}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_QWEN3_5 = _LLAMA_LIKE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
_GEMMA4 = _LLAMA_LIKE | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 8,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 3.0,
}
_QWEN4 = _QWEN3_5 | {
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_QWEN4_MOE = _QWEN4 | _EXPERTS | {"shared_expert_intermediate_size": 64, "eos_token_id": 30}
_QWEN4_MOE |= {"ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 100}
_SIZES = {
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4_MOE | {"split_ngram_parts": 2},
    "qwen4_exp_text": _QWEN4_MOE | {"split_ngram_parts": 4, "output_gate_type": "sigmoid"},
    "qwen3_next": _QWEN3_5
    | _EXPERTS
    | {"shared_expert_intermediate_size": 64, "rope_parameters": {"rope_theta": 100.0}},
    "lfm2_moe": _LLAMA_LIKE
    | _EXPERTS
    | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
    | {"num_dense_layers": 1, "tie_word_embeddings": False},
    "lfm3": _LLAMA_LIKE
    | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "sliding_attention"]}
    | {"head_dim": 32, "sliding_window": 8, "tie_word_embeddings": False},
    "ministral3": _LLAMA_LIKE
    | {
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.3,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "muse_glimmer_text": _LLAMA_LIKE | {"head_dim": 32, "sliding_window": 8},
    "gemma4_unified_text": {n: v for n, v in _GEMMA4.items() if "per_layer" not in n}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
    | {"use_double_wide_mlp": False},
    "nemotron_h": {n: v for n, v in _LLAMA_LIKE.items() if n != "num_hidden_layers"}
    | {"hybrid_override_pattern": "M-M*E", "head_dim": 32, "n_routed_experts": 6}
    | {"num_experts_per_tok": 2}
    | {"mamba_num_heads": 4, "mamba_head_dim": 48, "n_groups": 2, "ssm_state_size": 16}
    | {"moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 64},
    "granitemoehybrid": _LLAMA_LIKE
    | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
    | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
    | {"num_local_experts": 6, "shared_intermediate_size": 64, "attention_multiplier": 0.1},
    "glm4_moe_lite": _LLAMA_LIKE
    | {"num_key_value_heads": 4, "n_routed_experts": 6, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 96, "kv_lora_rank": 64, "q_lora_rank": 96, "v_head_dim": 48}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32},
    "qwen3_moe": _LLAMA_LIKE | _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen2_moe": _LLAMA_LIKE
    | _EXPERTS
    | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "lfm2": _LLAMA_LIKE
    | {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "tie_word_embeddings": False,
    },
    "gpt_oss": _LLAMA_LIKE
    | {
        "head_dim": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "max_position_embeddings": 131072,
    },
    "gemma4_text": _GEMMA4,
    "gpt2": _GPT2_LIKE,
    "gpt_bigcode": _GPT2_LIKE,
    "codegen": _GPT2_LIKE | {"rotary_dim": 16, "n_ctx": 512},
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 4},
    "granite": _LLAMA_LIKE | {"attention_multiplier": 0.1},
    "phi": _LLAMA_LIKE | {"num_key_value_heads": 4},
    "bloom": {"hidden_size": 128, "n_layer": 2, "n_head": 4},
    "opt": _LLAMA_LIKE | {"ffn_dim": 256, "word_embed_proj_dim": 128, "init_std": 0.1},
    **dict.fromkeys(["qwen3", "gemma", "gemma2", "gemma3_text"], _LLAMA_LIKE | {"head_dim": 48}),
}


def byte_tokenizer(swapped=False, more=()):
    """A token for each byte, three control tokens, and any more of those."""
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = controls + sorted(pre_tokenizers.ByteLevel.alphabet()) + list(more)
    tokens += [f"<unused{n}>" for n in range(VOCABULARY - len(tokens))]
    if swapped:
        tokens[40], tokens[41] = tokens[41], tokens[40]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*controls, *more])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=controls[2], chat_template=CHAT_TEMPLATE
    )


def text_config(model_type, **config):
    sizes = _SIZES.get(model_type, _LLAMA_LIKE) | {"initializer_range": 0.1} | config
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    return copy.deepcopy(
        {"vocab_size": VOCABULARY} | no_tokens | sizes
    )  # transformers writes into it


def tiny_model(model_type="llama", noise=0.0, rows=VOCABULARY, **config):
    """With `noise`, a perturbed copy of the model without it: a draft that is often right."""
    torch.manual_seed(0)
    sizes = transformers.AutoConfig.for_model(model_type, **text_config(model_type, **config))
    if model_type == "muse_glimmer_text":  # which has no class without an encoder
        model = transformers.AutoModelForImageTextToText.from_config(_with_encoder(sizes))
    else:
        model = transformers.AutoModelForCausalLM.from_config(sizes)
    perturb(model, noise)
    if model_type.startswith("gemma4"):  # whose attention is scaled by these weights alone
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
    if rows != VOCABULARY:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model.eval()


def _with_encoder(text):
    encoder = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes = {
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
        "image_token_id": 1,
        "video_token_id": 2,
    }
    return transformers.MuseGlimmerConfig(
        text_config=text, vision_config=encoder | {"num_attention_heads": 2}, **sizes
    )


def load_model(folder, **options):
    """Gives transformers' own model of a checkpoint."""
    is_nested = transformers.AutoConfig.from_pretrained(folder).model_type == "muse_glimmer"
    auto = (
        transformers.AutoModelForImageTextToText if is_nested else transformers.AutoModelForCausalLM
    )
    return auto.from_pretrained(folder, **options)


@torch.no_grad()
def perturb(model, noise, only=""):
    for name, weight in model.named_parameters():
        is_plain = weight.ndim == 1 and not re.search(r"conv\d", name)
        if is_plain or name.endswith("proj_bias"):  # or norms and biases would do nothing
            weight += 0.1 * torch.randn_like(weight)
        if name.endswith("ple.conv1d.weight"):  # which starts as zeros
            weight.normal_(0, 0.3)
        if name.endswith("gate_up_proj_bias"):  # or gpt-oss's limits would never bind
            weight[:, :4] = torch.tensor([8.0, -0.9, 0.1, -9.0])
        if name.endswith("A_log"):  # or the state would be gone after a few tokens
            weight -= 5
    for name, scalar in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias", "correction_bias")):
            scalar += 0.1 * torch.randn_like(scalar)
    for name, weight in model.named_parameters():
        weight += noise * (only in name) * weight.std() * torch.randn_like(weight)


def save_checkpoint(folder, model_type="llama", swapped=False, **options):
    tiny_model(model_type, **options).save_pretrained(folder)
    byte_tokenizer(swapped).save_pretrained(folder)
    return folder
