"""Qwen3-Next, which is Qwen3.5 with experts, but for how its delta nets' matrices are stored."""

from dataclasses import replace
from functools import partial

import numpy as np

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.families.qwen3_5 import hybrid_model, shared_experts
from intel_spec.models.layers.block import Block
from intel_spec.models.layers.delta_net import DeltaNet
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.weights import Linear


def qwen3_next(config: Config) -> Description:
    parts = Parts(config, 2, 256, offset=1.0)
    model = hybrid_model(config, parts, partial(shared_experts, config, parts), sees=False)
    return replace(model, blocks=tuple(map(_fused, model.blocks)))


def _fused(block: Block) -> Block:
    """Two matrices hold all six, and give each key head its rows of each in turn."""
    if not isinstance(layer := block.mixer, DeltaNet):
        return block
    served = layer.heads // layer.key_heads

    def rows_of(*sizes: int) -> list[list[int]]:
        rows = np.arange(layer.key_heads * sum(sizes)).reshape(layer.key_heads, -1)
        return [part.ravel().tolist() for part in np.hsplit(rows, np.cumsum(sizes[:-1]))]

    def part_of(own: Linear, name: str, rows: int, taken: list[int]) -> Linear:
        module = own.name.rpartition(".")[0]
        return replace(own, name=f"{module}.{name}", rows=rows, part=tuple(taken))

    queries, keys, values, gates = rows_of(*[layer.key_size] * 2, *[served * layer.value_size] * 2)
    (strengths, times), rows = rows_of(served, served), layer.joined.rows + layer.gate.rows
    fused = replace(
        layer,
        joined=part_of(layer.joined, "in_proj_qkvz", rows, queries + keys + values),
        gate=part_of(layer.gate, "in_proj_qkvz", rows, gates),
        times=part_of(layer.times, "in_proj_ba", 2 * layer.heads, times),
        strengths=part_of(layer.strengths, "in_proj_ba", 2 * layer.heads, strengths),
    )
    return replace(block, mixer=fused)
