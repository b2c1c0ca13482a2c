"""Tiny diffusion and PIPO checkpoints, and torch models that have an export's rounded weights."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from intel_spec.models.families import describe
from intel_spec.models.readers.names import usual_name
from intel_spec.models.readers.safetensors import tensor_shapes
from support.tiny import save_checkpoint
from support.weights import dequantized

MASK = PAD = 271
DIFFUSING = {"sdar", "sdar_moe"}  # the families that transformers and llama.cpp lack
STRATEGIES = "sequential", "low_confidence_static", "low_confidence_dynamic", "entropy_bounded"
MAKERS_KEYS = {"debug": False, "ep_size": 1, "fuse_cross_entropy": True, "use_deepep": False}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return config


def save_sdar(folder, block=4, kind="qwen3", sharpness=6, **options):
    """Sharp logits make some confidences pass the thresholds, and others not."""
    tensors = load_file(file := save_checkpoint(folder, kind, **options) / "model.safetensors")
    tensors["lm_head.weight"] *= sharpness
    tensors["lm_head.weight"][MASK] = 0  # its makers' loop never ends a block that holds one
    save_file(tensors, file, {"format": "pt"})
    own = {"model_type": kind.replace("qwen3", "sdar"), "architectures": ["SDARForCausalLM"]}
    edit_config(folder, block_size=block, mask_token_id=MASK, **own, **MAKERS_KEYS)
    return folder


def as_qwen(source, export=None):
    config = json.loads((source / "config.json").read_text())
    kind = config.pop("model_type").replace("sdar", "qwen3")
    sizes = transformers.AutoConfig.for_model(kind, **config | {"architectures": None})
    model = transformers.AutoModelForCausalLM.from_pretrained(source, config=sizes)
    return with_weights_of(export, model) if export else model


@torch.no_grad()
def with_weights_of(export, model):
    weights = {usual_name(name): weight for name, weight in model.named_parameters()}
    for name, values in dequantized(export):
        weights[f"{name}.weight"].copy_(torch.tensor(values))
    return model.eval()


@torch.no_grad()
def block_logits(model, tokens, size):
    blocks = torch.arange(len(tokens)) // size
    mask = torch.where(blocks <= blocks[:, None], 0.0, -torch.inf)[None, None]
    return model(torch.tensor([tokens]), attention_mask=mask, use_cache=False).logits[0].numpy()


def save_pipo(folder, kind="qwen3_5_text", compressor="mlp", pad=PAD):
    """Its confidences spread widely, so that some second tokens stay and others do not."""
    tensors = load_file(file := save_checkpoint(folder, kind) / "model.safetensors")
    config = edit_config(folder, compressor_type=compressor, pair_pad_token_id=pad)
    held = set(map(usual_name, tensors))
    for name, shape in tensor_shapes(describe(config)).items():
        if name not in held:
            is_plain_norm = "norm" in name and kind != "qwen3_5_text"
            spread = 1.0 if "fc2" in name else 0.1
            tensors[name.removeprefix("model.")] = spread * torch.randn(shape) + is_plain_norm
    save_file(tensors, file, {"format": "pt"})
    return folder
