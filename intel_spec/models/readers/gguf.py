"""Reads a GGUF file's weights by the checkpoint's names, with the file's own integers."""

import re
from dataclasses import replace

from intel_spec.errors import ModelError
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.models.bundle import ModelFolder
from intel_spec.models.description import Description, Linear, Norm
from intel_spec.models.gguf.file import GgufTensor, read_gguf
from intel_spec.models.gguf.quants import QUANTS
from intel_spec.models.readers.integers import Stored
from intel_spec.models.readers.safetensors import check_tensor_names, tensor_shapes
from intel_spec.models.readers.tensors import Floats

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}


class GgufWeights:
    def __init__(self, folder: ModelFolder, description: Description) -> None:
        file, shapes = folder.gguf_files[0], tensor_shapes(description)
        held = read_gguf(folder.gguf_files)[1]
        names = {name: _gguf_name(name) for name in shapes}
        missing = [theirs for theirs in names.values() if theirs not in held]
        misshapen = [t for name, t in names.items() if t in held and held[t].shape != shapes[name]]
        check_tensor_names(str(file), missing, misshapen)
        if unused := held.keys() - names.values() - {"rope_freqs.weight"}:
            raise ModelError(
                f"{file} holds {min(unused)}, for which a {folder.model_type} model has no place. "
                "Use a file of a dense model, or its checkpoint."
            )
        self._tensors = {name: held[theirs] for name, theirs in names.items()}
        self._head_size = folder.config["head_dim"] if folder.model_type == "llama" else None

    @property
    def names(self) -> list[str]:
        return list(self._tensors)

    def tensor(self, name: str) -> GgufTensor:
        """llama.cpp interleaves the two halves of each of Llama's heads, and this parts them."""
        tensor = self._tensors[name]
        if not (self._head_size and re.search(r"\.[qk]_proj\.", name)):
            return tensor
        heads = tensor.data.reshape(tensor.shape[0] // self._head_size, self._head_size // 2, 2, -1)
        return replace(tensor, data=heads.swapaxes(1, 2).reshape(tensor.data.shape))

    def fit(self, description: Description) -> Description:
        return description

    def matrix(self, linear: Linear) -> Stored:
        name = f"{linear.tied_to or linear.name}.weight"
        if not (quant := QUANTS.get(self._tensors[name].kind)):
            raise NotCoveredError(f"it holds {_gguf_name(name)} as floats")
        return Stored(
            quant.format(linear.inputs),
            name,
            lambda: quant.matrix(self.tensor(name).data, linear.inputs),
        )

    embedding = matrix

    def bias(self, linear: Linear) -> Floats:
        return self.tensor(f"{linear.name}.bias").floats()

    def norm_weights(self, norm: Norm) -> Floats:
        return self.tensor(f"{norm.name}.weight").floats()

    def norm_bias(self, norm: Norm) -> Floats:
        return self.tensor(f"{norm.name}.bias").floats()


def _gguf_name(name: str) -> str:
    module, _, part = name.rpartition(".")
    if found := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module):
        return f"blk.{found[1]}.{_NAMES[found[2]]}.{part}"
    return f"{_NAMES[module]}.{part}"
