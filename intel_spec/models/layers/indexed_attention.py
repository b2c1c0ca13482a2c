"""Qwen4's sparse attention."""

from dataclasses import dataclass

from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.ops import Ops, V
from intel_spec.models.layers.states import Paged, State
from intel_spec.models.layers.weights import Linear, Norm


@dataclass(frozen=True)
class Indexer:
    """Rates each whole group of tokens by the sum of its heads' positive scores.

    Every token gets the key of the group that it would end, so the keys roll back as others do.
    Such a key has the position of the group's first token.
    """

    query: Linear
    key: Linear
    query_norm: Norm
    key_norm: Norm
    pooling: Convolution  # which takes the mean of a group
    chosen: int  # groups

    @property
    def head_size(self) -> int:
        return self.key.outputs

    @property
    def group(self) -> int:
        return self.pooling.taps


@dataclass(frozen=True, kw_only=True)
class IndexedAttention(Attention):
    """A query sees the groups that its indexer rates best, and the tokens after the last group."""

    indexer: Indexer

    def states(self) -> tuple[State, ...]:
        return *super().states(), Paged(1, self.indexer.head_size, 0), self.indexer.pooling.state

    def _attend(self, ops: Ops[V], x: V, queries: V, new: tuple[V, V] | None) -> V:
        assert new
        own = self.indexer
        asking, keys = ops.linear(own.query, x), ops.linear(own.key, x)
        keys = ops.norm(own.key_norm, ops.convolve(own.pooling, keys))
        return ops.attend_by_index(self, queries, new, (ops.norm(own.query_norm, asking), keys))
