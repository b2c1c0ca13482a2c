"""Tiny GGUF files, laid out as llama.cpp's converter does, through the gguf package."""

import gguf
import numpy as np
import torch

from support.tiny import CHAT_TEMPLATE, byte_tokenizer, tiny_model

Kind = gguf.GGMLQuantizationType
SIZES = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
# Where the f16 factors of a block lie, and a size for each that gives usual weights.
_FACTORS = {"Q4_K": {0: 3e-4, 2: 2e-3}, "Q5_K": {0: 1.5e-4, 2: 2e-3}, "Q6_K": {208: 4e-5}}


def quantize(values, kind):
    """The package cannot round to K-quants, so their blocks are random."""
    if kind not in _FACTORS:
        return gguf.quantize(values, Kind[kind])
    size = gguf.GGML_QUANT_SIZES[Kind[kind]][1]
    random = np.random.default_rng(abs(int(values.sum() * 1e3)))
    blocks = random.integers(0, 256, (values.size // 256, size), np.uint8)
    for at, factor in _FACTORS[kind].items():
        halves = (factor * random.uniform(0.5, 1, (len(blocks), 1))).astype(np.float16)
        blocks[:, at : at + 2] = halves.view(np.uint8)
    return blocks.reshape(len(values), -1)


def interleaved(values, heads):
    return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def add_tokenizer(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokens = byte_tokenizer().convert_ids_to_tokens(range(271))
    writer.add_token_list([*tokens, "ab"])
    writer.add_token_types([3] * 3 + [1] * 269)
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHAT_TEMPLATE)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def save_gguf(file, kind, model_type="llama", metadata=None, split=0, **config):
    """Returns the model in transformers, with the weights that the file holds."""
    model = tiny_model(model_type, **SIZES | {"head_dim": 64} | config)
    writer = gguf.GGUFWriter(file, model_type, split_max_tensors=split)
    writer.add_block_count(2)
    writer.add_context_length(512)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-6)
    add_tokenizer(writer)
    for name, value in (metadata or {}).items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model_type.upper()], 2)
    for name, weight in model.named_parameters():
        own = kind if weight.ndim == 2 else "F32"
        data = quantize(weight.numpy().copy(), own)
        weight.copy_(torch.tensor(gguf.dequantize(data, Kind[own])))
        if model_type == "llama" and (heads := {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2])):
            data = interleaved(data, heads)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=Kind[own])
    finish(writer)
    return model
