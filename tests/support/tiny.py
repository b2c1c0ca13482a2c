"""Tiny checkpoints of real architectures, with random weights."""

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
_SIZES = {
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


def byte_tokenizer(swapped=False):
    """A token for each byte, and three control tokens."""
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = controls + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<unused{n}>" for n in range(VOCABULARY - len(tokens))]
    if swapped:
        tokens[40], tokens[41] = tokens[41], tokens[40]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(controls)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=controls[2], chat_template=CHAT_TEMPLATE
    )


def tiny_model(model_type="llama", noise=0.0, rows=VOCABULARY, **config):
    """With `noise`, a perturbed copy of the model without it: a draft that is often right."""
    sizes = _SIZES.get(model_type, _LLAMA_LIKE) | {"initializer_range": 0.1} | config
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **no_tokens | sizes)
    )
    perturb(model, noise)
    if rows != VOCABULARY:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model.eval()


@torch.no_grad()
def perturb(model, noise, only=""):
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and "conv" not in name:  # or norms and biases would do nothing
            weight += 0.1 * torch.randn_like(weight)
    for name, weight in model.named_parameters():
        weight += noise * (only in name) * weight.std() * torch.randn_like(weight)


def save_checkpoint(folder, model_type="llama", swapped=False, **options):
    tiny_model(model_type, **options).save_pretrained(folder)
    byte_tokenizer(swapped).save_pretrained(folder)
    return folder
