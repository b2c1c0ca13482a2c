"""Qwen4's embeddings of the last two or three tokens, which a hash finds in a large table."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.ops import Ops, V, repeated
from intel_spec.models.layers.weights import Linear, Norm

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class NgramTable:
    """Each length of n-gram has several heads, and each head a prime number of rows."""

    rows: Linear  # a stack of its shards, through which rows are counted
    multipliers: tuple[int, ...]  # of a token, of the one before, and so on
    sizes: tuple[int, ...]  # of each head
    boundary: int  # the token that ends a text, and stands for all before it

    @property
    def width(self) -> int:
        return len(self.sizes) * self.rows.inputs

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.sizes[:-1])]

    @property
    def heads_per_length(self) -> int:
        return len(self.sizes) // (len(self.multipliers) - 1)

    def look_up(self, before: Sequence[int], tokens: Sequence[int], parents: Sequence[int]) -> Ids:
        """Gives [token, head]. A parent of -1 is the last of the tokens `before`."""
        order, end = len(self.multipliers), self.boundary
        last = (end,) * order
        for token in before[-order:]:
            last = self._extended(last, token)
        grams: list[tuple[int, ...]] = []
        for token, parent in zip(tokens, parents, strict=True):
            grams.append(self._extended(grams[parent] if parent >= 0 else last, token))
        hashes = np.bitwise_xor.accumulate(np.array(grams, np.int64) * self.multipliers, axis=1)
        return np.asarray(
            hashes[:, 1:].repeat(self.heads_per_length, 1) % self.sizes + self.offsets
        )

    def _extended(self, gram: tuple[int, ...], token: int) -> tuple[int, ...]:
        """The newest token comes first."""
        earlier = gram[:1] * len(gram) if gram[0] == self.boundary else gram
        return int(token), *earlier[:-1]


@dataclass(frozen=True)
class Ngrams:
    """Adds the n-grams' value to each stream, by how well their key fits it."""

    table: NgramTable
    key: Linear
    value: Linear
    key_norm: Norm  # these three have a group for each stream
    query_norm: Norm
    convolution_norm: Norm
    convolution: Convolution

    def forward(self, ops: Ops[V], streams: V) -> V:
        rows, count = ops.embed_ngrams(self.table), self.key_norm.groups
        keys, value = ops.linear(self.key, rows), ops.linear(self.value, rows)
        fits = ops.agree(ops.norm(self.key_norm, keys), ops.norm(self.query_norm, streams), count)
        values = ops.gate(repeated(ops, value, count), fits)
        spread = ops.convolve(self.convolution, ops.norm(self.convolution_norm, values))
        return ops.add(values, ops.activate("silu", spread, None))
