"""Finds the table of n-grams in a checkpoint, which holds it whole or in shards."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from intel_spec.errors import ModelError
from intel_spec.models.layers.ngrams import NgramTable
from intel_spec.models.layers.weights import Linear
from intel_spec.models.readers.stacks import held_apart
from intel_spec.models.readers.tensors import Tensor

_SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_\d+\.weight")


def with_shards_scaled(held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In FP8, all shards have one scale."""
    tables = {name: found[1] for name in held if (found := _SHARD.fullmatch(name))}
    scales = {f"{name}_scale": f"{table}.weight_scale" for name, table in tables.items()}
    others = {name: held[name] for name in held.keys() - scales.values()}
    return others | {own: held[shared] for own, shared in scales.items() if shared in held}


def find_shards(found: Mapping[str, Tensor], table: Linear) -> dict[str, Tensor]:
    name = f"{table.name}.weight"
    if (whole := found.get(name)) and whole.shape == (math.prod(table.shape[:2]), table.inputs):
        return {name: replace(whole, shape=table.shape)}
    shards = held_apart(found, table, f"{table.name}.shard_{{}}.weight")
    return {name: shards} if shards else {}


def check_hash(held: Mapping[str, Tensor], name: str, table: NgramTable) -> None:
    """The config's seed makes these numbers, but transformers would take the checkpoint's own."""
    module = table.rows.name.rpartition(".")[0]
    for part, due in (
        ("layer_multipliers", table.multipliers),
        ("ngram_heads_vocab_sizes", table.sizes),
    ):
        own = held.get(f"{module}.{part}")
        if own and own.kind == "i64" and tuple(own.data.view(np.int64)) != due:
            raise ModelError(
                f"{name} has other {part} than its config gives. Check that config.json is its own."
            )
