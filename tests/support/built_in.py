"""Tiny checkpoints with an MTP head, named as each family's makers do."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.tiny import save_checkpoint

_ONE = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
_QWEN = {"fc": 2, "pre_fc_norm_embedding": 0, "pre_fc_norm_hidden": 0, "norm": 0}
_QWEN4 = {"fc_embedding": 1, "fc_hidden": 1, "pre_fc_norm_embedding": 0, "pre_fc_norm_hidden": -3}
_JOINT = {"eh_proj": 2, "enorm": 0, "hnorm": 0}
_TWO = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_SEES_ALL = {"indexer_budget": 128}
# The target's config, that of a model whose layers are the head's, their prefix, what announces the
# head, and its other modules. Those have their inputs, or a norm's width negated, in model widths.
BUILT_IN = {
    "qwen3_next": (_TWO, _ONE, "mtp.layers.{}.", {}, {f"mtp.{n}": v for n, v in _QWEN.items()}),
    **dict.fromkeys(
        ["qwen4_moe_text", "qwen4_exp_text"],
        (
            _SEES_ALL | _TWO | {"ple_layer_ids": [1]},
            _SEES_ALL | _ONE | {"ple_layer_ids": []},
            "mtp.layers.{}.",
            {"mtp_num_hidden_layers": 1, "num_mtp_layers": 1},
            {f"mtp.{name}": size for name, size in _QWEN4.items()},
        ),
    ),
    "glm4_moe_lite": (
        {},
        {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
        "model.layers.2.",
        {"num_nextn_predict_layers": 1},
        {f"model.layers.2.{n}": v for n, v in (_JOINT | {"shared_head.norm": 0}).items()},
    ),
    "nemotron_h": (
        {"hybrid_override_pattern": "MEM*E"},
        {"hybrid_override_pattern": "*E"},
        "mtp.layers.{}.",
        {"num_nextn_predict_layers": 1},
        {f"mtp.layers.0.{n}": v for n, v in _JOINT.items()} | {"mtp.layers.1.final_layernorm": 0},
    ),
}


def save_with_head(parent, family):
    sizes, own, prefix, announcement, modules = BUILT_IN[family]
    folder = save_checkpoint(parent / "target", family, **sizes)
    layers = load_file(save_checkpoint(parent / "head", family, **own) / "model.safetensors")
    held, config = load_file(folder / "model.safetensors"), folder / "config.json"
    for name, tensor in layers.items():
        _, module, *rest = name.split(".", 3)
        if module == "layers":
            held[prefix.format(rest[0]) + rest[1]] = tensor
        elif module == "hyper_connection_mixer":
            held[name.replace("model.", "mtp.")] = tensor
    for name, size in modules.items():
        matrix = torch.randn(128, 128 * max(size, 1)) * 0.1
        norm = torch.randn(128 * max(-size, 1)) * 0.1 + (not family.startswith("qwen"))
        held[f"{name}.weight"] = matrix if size > 0 else norm
    save_file(held, folder / "model.safetensors", {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | announcement))
    return folder
