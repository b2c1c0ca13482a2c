"""Attention, with rotary positions."""

from dataclasses import dataclass
from typing import Literal

from intel_spec.models.layers.ops import Ops, V, normed
from intel_spec.models.layers.states import Paged, State
from intel_spec.models.layers.weights import Linear, Norm, Vector


@dataclass(frozen=True)
class Rope:
    """Turns the first elements of each head, pairing each with the one half their number away."""

    frequencies: tuple[float, ...]  # one for each pair
    factor: float = 1.0  # of the cosines and sines
    axes: tuple[int, ...] = ()  # whether each pair follows an image's time, height or width
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for a text past its short context


@dataclass(frozen=True)
class Sharpening:
    """Multiplies a token's queries by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class Attention:
    """Mixes the values of earlier tokens, by how well their keys fit a token's queries."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    head_size: int
    scale: float
    rope: Rope | None
    window: int = 0  # how many tokens a query sees, itself among them; 0 for all
    cap: float = 0.0  # the soft limit of the scores; 0 for none
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    gate: Linear | None = None  # whose sigmoid weighs each head's results, or each element
    sharpening: Sharpening | None = None
    sinks: Vector | None = None  # one more score for each head, which has no value
    source: int | None = None  # the earlier block that makes its keys and values, if one does
    # What a query sees of its own pass: the tokens up to itself, all of them, or none.
    mask: Literal["past", "block", "cache"] = "past"

    @property
    def heads(self) -> int:
        return self.query.outputs // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.key.outputs // self.head_size

    def states(self) -> tuple[State, ...]:
        is_own = self.source is None
        return (Paged(self.kv_heads, self.head_size, self.window),) if is_own else ()

    def mix(self, ops: Ops[V], x: V) -> V:
        queries = ops.linear(self.query, x)
        gates = ops.linear(self.gate, x) if self.gate else None
        adds_keys = self.source is None and self.mask != "cache"
        new = self.keys_and_values(ops, x) if adds_keys else None
        queries = ops.sharpen(self.sharpening, queries) if self.sharpening else queries
        mixed = self._attend(ops, x, self._placed(ops, self.query_norm, queries), new)
        return mixed if gates is None else ops.gate(mixed, gates)

    def keys_and_values(self, ops: Ops[V], x: V) -> tuple[V, V]:
        keys = ops.linear(self.key, x)
        values = keys if self.value == self.key else ops.linear(self.value, x)
        values = normed(ops, self.value_norm, values)
        return self._placed(ops, self.key_norm, keys), values

    def _attend(self, ops: Ops[V], x: V, queries: V, new: tuple[V, V] | None) -> V:
        return ops.attend(self, queries, new)

    def _placed(self, ops: Ops[V], norm: Norm | None, heads: V) -> V:
        heads = normed(ops, norm, heads)
        return ops.rotate(self, heads) if self.rope else heads
