"""Tiny GGUF files, laid out as llama.cpp's converter does, through the gguf package."""

import gguf
import numpy as np
import torch

from intel_spec.models.gguf.quants import QUANTS
from support.tiny import CHAT_TEMPLATE, byte_tokenizer, tiny_model

Kind = gguf.GGMLQuantizationType
SIZES = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}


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
        data = gguf.quantize(weight.numpy().copy(), Kind[own])
        weight.copy_(torch.tensor(gguf.dequantize(data, Kind[own])))
        if model_type == "llama" and (heads := {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2])):
            data = interleaved(data, heads)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=Kind[own])
    finish(writer)
    return model


def rewrite(source, file, change, metadata=None):
    """change(name, floats) gives the tensors that take its place, each with its type."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(file, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for name, value in (metadata or {}).items():
        held = gguf.GGUFValueType
        writer.add_key_value(
            name, value, held.UINT32 if type(value) is int else held.get_type(value)
        )
    for tensor in reader.tensors:
        floats = gguf.dequantize(tensor.data, tensor.tensor_type)
        for name, (data, kind) in change(tensor.name, floats).items():
            quant, data = QUANTS[kind], np.ascontiguousarray(data).view(np.uint8)
            shape = *data.shape[:-1], data.shape[-1] // quant.block_bytes * quant.block
            # As int8 and by number, since the package does not know the newest types.
            writer.add_tensor(name, data.view(np.int8), shape, raw_dtype=quant.number)
    finish(writer)
