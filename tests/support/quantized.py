"""Checkpoints in the layouts of GPTQ, AWQ, compressed-tensors and FP8, packed here."""

import json
import re
import shutil
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file

GROUP = 32
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _packed(nibbles, order=range(8)):
    """Puts each eight neighbours of a row into one word, the first of `order` lowest."""
    eights = nibbles.long().unflatten(1, (-1, 8))[..., list(order)] & 15
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def _stream(codes, bits):
    """Packs each row into words, as one stream of bits that begins with the lowest."""
    flags = codes.long().numpy()[..., None] >> np.arange(bits) & 1
    flags = np.pad(flags.reshape(len(codes), -1), [(0, 0), (0, -codes.shape[1] * bits % 32)])
    return torch.from_numpy(np.packbits(flags, axis=1, bitorder="little").view(np.int32))


def _integers(weight, bits, group, dtype, reorders=False, is_symmetric=False):
    """Gives the codes, the scales, the zero points, each input's group, and the floats."""
    inputs, most = weight.shape[1], 2**bits - 1
    group_of = (torch.randperm(inputs) if reorders else torch.arange(inputs)) // min(group, inputs)
    groups = [weight[:, group_of == each] for each in group_of.unique()]
    low, high = (torch.stack([end(g, 1) for g in groups], 1) for end in (torch.amin, torch.amax))
    scales = ((high - low) / most).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round()
    if not is_symmetric:
        zeros[1, 0], zeros[2, 0] = 0, most  # on which GPTQ's tools differ
    wide = scales.float()[:, group_of]
    codes = (weight / wide + zeros[:, group_of]).round().clamp(0, most)
    return codes, scales, zeros, group_of.int(), (codes - zeros[:, group_of]) * wide


def gptq(weight, bits=4, group=GROUP, reorders=False, low=1, by_words=False):
    codes, scales, zeros, group_of, floats = _integers(weight, bits, group, torch.half, reorders)
    held = _stream(zeros.T, bits) - 0x11111111 if by_words else _stream(zeros.T - low, bits)
    parts = {"qweight": _stream(codes, bits).T, "qzeros": held, "scales": scales.T}
    return parts | {"g_idx": group_of}, floats


def awq(weight):
    codes, scales, zeros, _, floats = _integers(weight, 4, GROUP, torch.half)
    parts = {"qweight": _packed(codes.T, _AWQ_ORDER), "qzeros": _packed(zeros.T, _AWQ_ORDER)}
    return parts | {"scales": scales.T}, floats


def packed(weight, bits=4, group=GROUP, dtype=torch.bfloat16, is_symmetric=True, reorders=False):
    codes, scales, zeros, group_of, floats = _integers(
        weight, bits, group, dtype, reorders, is_symmetric
    )
    parts = {"weight_packed": _stream(codes, bits), "weight_scale": scales}
    parts |= {} if is_symmetric else {"weight_zero_point": _stream(zeros.T, bits).T}
    parts |= {"weight_g_idx": group_of} if reorders else {}
    return parts | {"weight_shape": torch.tensor(weight.shape)}, floats


def int8(weight):
    codes, scales, _, _, floats = _integers(weight, 8, 1 << 20, torch.float, is_symmetric=True)
    parts = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    return parts | {"input_scale": torch.ones(1)}, floats


def fp8(weight, block=(1 << 20, 1 << 20), name="weight_scale"):
    rows, inputs = (torch.arange(n) // side for n, side in zip(weight.shape, block, strict=True))
    scales = weight.abs().max() / 448 * (1 + torch.rand(rows[-1] + 1, inputs[-1] + 1))
    codes = (weight / scales[rows][:, inputs]).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales.squeeze()}, codes.float() * scales[rows][:, inputs]


def fp4(weight, group):
    """MXFP4 in groups of 32, and NVFP4 in groups of 16."""
    peaks, parts = weight.unflatten(1, (-1, group)).abs().amax(2) / 6, {}
    if group == 32:
        held = (peaks.log2().ceil() + 127).to(torch.uint8)
        scales = 2 ** (held - 127.0)
    else:
        parts["weight_global_scale"] = divisor = 448 / peaks.max().reshape(1)
        held = (peaks * divisor).to(torch.float8_e4m3fn)
        scales = held.float() / divisor
    scales = scales.repeat_interleave(group, 1)
    codes = ((weight / scales)[..., None] - _E2M1).abs().argmin(2)
    parts |= {"weight_packed": _stream(codes, 4).view(torch.uint8), "weight_scale": held}
    return parts, _E2M1[codes] * scales


def save_packed(source, folder, pack, config, chosen=r"_proj\.weight$|\.w\d\.weight$"):
    """`pack` gives a matrix's parts, and the floats for which they stand. Returns all of those."""
    torch.manual_seed(0)
    shutil.copytree(source, folder)
    held, floats = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name in filter(re.compile(chosen).search, floats):
        parts, floats[name] = pack(held.pop(name).float())
        held |= {name.removesuffix("weight") + n: t.contiguous() for n, t in parts.items()}
    save_file(held, folder / "model.safetensors", {"format": "pt"})
    whole = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(whole | {"quantization_config": config}))
    return floats


def save_floats(source, folder, floats):
    shutil.copytree(source, folder)
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_quantized(source, folder, method, reorders=False, **changes):
    """Returns a checkpoint of GPTQ or AWQ, and one of the floats for which its integers stand."""
    config = {"quant_method": method, "bits": 4, "group_size": GROUP}
    config |= {"version": "gemm"} if method == "awq" else {"desc_act": reorders, "sym": False}
    pack = awq if method == "awq" else partial(gptq, reorders=reorders)
    floats = save_packed(source, folder / method, pack, config | changes)
    return folder / method, save_floats(source, folder / "rounded", floats)
