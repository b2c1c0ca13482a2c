"""Checkpoints in the layouts of AutoGPTQ and AutoAWQ, packed here from their formats alone."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

GROUP = 32
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _packed(nibbles, order=range(8)):
    """Puts each eight neighbours of a row into one word, the first of `order` lowest."""
    eights = nibbles.long().unflatten(1, (-1, 8))[..., list(order)] & 15
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def save_quantized(source, folder, method, reorders=False, **changes):
    """Returns that checkpoint, and one of the floats for which its integers stand."""
    packed, rounded = (shutil.copytree(source, folder / each) for each in (method, "rounded"))
    held, floats = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name in [each for each in held if each.endswith("_proj.weight")]:
        weight, module = held.pop(name).T, name.removesuffix(".weight")  # [input, output]
        order = torch.randperm(len(weight)) if reorders else torch.arange(len(weight))
        groups, group_of = weight[order].unflatten(0, (-1, GROUP)), order.argsort() // GROUP
        scales = ((groups.amax(1) - groups.amin(1)) / 15).half()
        zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
        levels = (weight / scales[group_of] + zeros[group_of]).round().clamp(0, 15)
        floats[name] = ((levels - zeros[group_of]) * scales[group_of]).T.contiguous()
        if method == "awq":
            parts = {"qweight": _packed(levels, _AWQ_ORDER), "qzeros": _packed(zeros, _AWQ_ORDER)}
        else:
            parts = {"qweight": _packed(levels.T).T, "qzeros": _packed(zeros - 1)}
            parts["g_idx"] = group_of.int()
        held |= {f"{module}.{n}": t.contiguous() for n, t in (parts | {"scales": scales}).items()}
    for path, tensors in (packed, held), (rounded, floats):
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    config = {"quant_method": method, "bits": 4, "group_size": GROUP}
    config |= {"version": "gemm"} if method == "awq" else {"desc_act": reorders, "sym": False}
    whole = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(
        json.dumps(whole | {"quantization_config": config | changes})
    )
    return packed, rounded
