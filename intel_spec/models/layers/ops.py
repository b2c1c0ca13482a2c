"""The operations that a forward pass is written in, and that each engine implements.

They are this coarse because OpenVINO fuses only exact patterns, and the executor has whole kernels.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Generic, Literal, NoReturn, TypeVar

if TYPE_CHECKING:
    from intel_spec.models.layers.attention import Attention, Sharpening
    from intel_spec.models.layers.convolution import Convolution
    from intel_spec.models.layers.delta_net import DeltaNet
    from intel_spec.models.layers.feed_forward import Activation, Experts
    from intel_spec.models.layers.indexed_attention import IndexedAttention
    from intel_spec.models.layers.mamba import Mamba
    from intel_spec.models.layers.ngrams import NgramTable
    from intel_spec.models.layers.weights import Linear, Norm, Vector

V = TypeVar("V")  # an engine's value: [token, width], which is never changed in place


class LackingError(Exception):
    """Names an operation that an engine does not have."""


class Ops(Generic[V]):
    """An engine overrides the operations that it has. Each of the others raises LackingError."""

    def embed(self, table: Linear) -> V:
        """Gives each token's row."""
        self._lacks("embeddings")

    def embed_beside(self, table: Linear, token: Literal["second", "next"]) -> V:
        """Gives the row of each pair's second token, or of the next pair's first."""
        self._lacks("pairs of tokens")

    def embed_ngrams(self, table: NgramTable) -> V:
        """Gives the rows of the n-grams that each token ends, side by side."""
        self._lacks("embeddings of n-grams")

    def linear(self, matrix: Linear, x: V) -> V:
        self._lacks("matrix products")

    def linear_by_head(self, stack: Linear, x: V) -> V:
        """Multiplies each head of x by its own matrix, or by the only one if it is no stack."""
        self._lacks("products by head")

    def norm(self, norm: Norm, x: V) -> V:
        self._lacks("norms")

    def activate(self, kind: Activation, gates: V, ups: V | None) -> V:
        """Gives the activation of the gates, times the ups if there are any."""
        self._lacks("activations")

    def gate(self, x: V, gates: V) -> V:
        """Gives x * sigmoid(gates). Each gate may serve a run of elements."""
        self._lacks("gates")

    def rotate(self, layer: Attention, heads: V) -> V:
        self._lacks("rotary positions")

    def sharpen(self, sharpening: Sharpening, queries: V) -> V:
        self._lacks("queries that grow with their positions")

    def attend(self, layer: Attention, queries: V, new: tuple[V, V] | None) -> V:
        """Adds any new keys and values to the layer's state, and attends to that."""
        self._lacks("attention")

    def attend_by_index(
        self, layer: IndexedAttention, queries: V, new: tuple[V, V], index: tuple[V, V]
    ) -> V:
        """Likewise, to what the indexer's queries and keys choose, which it first turns."""
        self._lacks("indexers")

    def remember(self, layer: Attention, keys: V, values: V) -> None:
        """Only adds them to the state."""
        self._lacks("a cache")

    def new_keys(self, layer: Attention) -> tuple[V, V]:
        """Gives the keys and the values that this pass has added."""
        self._lacks("taps")

    def convolve(self, layer: Convolution, x: V) -> V:
        self._lacks("convolutions")

    def delta_rule(self, layer: DeltaNet, joined: V, times: V, strengths: V) -> V:
        self._lacks("delta nets")

    def scan(self, layer: Mamba, joined: V, times: V) -> V:
        self._lacks("Mamba-2")

    def experts(self, layer: Experts, asked: V, given: V) -> V:
        """Routes each token by `asked`, and sums what its experts make of `given`."""
        self._lacks("experts")

    def add(self, x: V, y: V, factor: float = 1.0) -> V:
        """Gives x + factor * y."""
        self._lacks("sums")

    def multiply(self, x: V, y: V) -> V:
        self._lacks("products")

    def agree(self, x: V, y: V, heads: int) -> V:
        """Gives each head's x . y / sqrt(size), shrunk to its root with its sign kept."""
        self._lacks("embeddings of n-grams")

    def scale(self, x: V, factor: float) -> V:
        self._lacks("scales")

    def weigh(self, x: V, factors: Vector) -> V:
        """Scales each run of elements by a number that the checkpoint holds."""
        self._lacks("learnt scales")

    def cap(self, x: V, limit: float) -> V:
        """Gives limit * tanh(x / limit)."""
        self._lacks("soft caps")

    def slice(self, x: V, start: int, width: int, heads: int = 1) -> V:
        """Takes these elements of each head."""
        self._lacks("slices")

    def join(self, first: V, second: V, heads: int = 1) -> V:
        """Sets the two side by side, in each head."""
        self._lacks("joins")

    def insert(self, embeddings: V) -> V:
        """Puts in the embeddings that tokens bring along, if this engine's passes have any."""
        return embeddings

    def pick(self, x: V) -> V:
        """Keeps the tokens for which logits are due, if this engine's passes name those."""
        return x

    def _lacks(self, what: str) -> NoReturn:
        raise LackingError(what)


def repeated(ops: Ops[V], x: V, count: int) -> V:
    return functools.reduce(ops.join, [x] * count)


def normed(ops: Ops[V], norm: Norm | None, x: V) -> V:
    return ops.norm(norm, x) if norm else x
