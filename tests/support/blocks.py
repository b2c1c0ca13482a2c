"""Blocks of every GGUF type, and the weights that they stand for."""

import functools

import gguf
import numpy as np
import torch

from intel_spec.models.gguf.quants import QUANTS


def dequantize(rows, kind):
    """The gguf package lacks three types, whose weights are written out here."""
    if kind == "F8_E4M3":
        return torch.tensor(rows).view(torch.float8_e4m3fn).float().numpy()
    if kind not in ("Q1_0", "Q2_0"):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])
    blocks = rows.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (levels * blocks[:, :2].copy().view(np.float16)).reshape(len(rows), -1)


@functools.cache
def _usual_blocks(kind):
    count = 40_000 if kind == "NVFP4" else 4000
    blocks = np.random.default_rng(0).integers(0, 256, (count, QUANTS[kind].block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(dequantize(blocks, kind)).max(axis=1)
    return blocks[(peaks > 0.02) & (peaks < 0.2)]


def random_rows(kind, rows, inputs, seed=0):
    """Blocks of random bytes, of which those are kept that give weights of a usual size."""
    pool = _usual_blocks(kind)
    count = rows * inputs // QUANTS[kind].block
    return pool[np.random.default_rng(seed).integers(0, len(pool), count)].reshape(rows, -1)
