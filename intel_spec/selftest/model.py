"""Writes a small Llama with random weights, and a draft for it, without torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from intel_spec.models.families import describe
from intel_spec.models.readers.safetensors import tensor_shapes

CONTEXT = 512
# NPUW cuts a model up as it would a real one only from some number of equal layers on.
_TARGET_LAYERS, _DRAFT_LAYERS = 8, 2
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LATE_SHARE = 0.1  # of what a layer adds, past the draft's, so that the draft is often right


def write_pair(folder: Path) -> tuple[Path, Path]:
    """Gives the checkpoints of the target and of the draft, which is the target's first layers."""
    configs = [_CONFIG | {"num_hidden_layers": each} for each in (_TARGET_LAYERS, _DRAFT_LAYERS)]
    whole, own = (tensor_shapes(describe(each)) for each in configs)
    random, tensors = np.random.default_rng(0), {}
    for name, shape in whole.items():
        is_late = name not in own and name.endswith(("o_proj.weight", "down_proj.weight"))
        spread = 1.0 if "embed" in name else shape[-1] ** -0.5 * (_LATE_SHARE if is_late else 1)
        tensors[name] = (random.normal(len(shape) == 1, spread, shape)).astype(np.float32)
    paths = folder / "target", folder / "draft"
    for path, config, names in zip(paths, configs, (whole, own), strict=True):
        path.mkdir()
        (path / "config.json").write_text(json.dumps(config), encoding="utf-8")
        save_file({n: tensors[n] for n in names}, path / "model.safetensors", {"format": "pt"})
        _write_tokenizer(path)
    return paths


def _write_tokenizer(folder: Path) -> None:
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [each + each for each in tokens]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
