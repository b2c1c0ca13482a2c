"""Attention whose heads all read one short vector of each token, as in DeepSeek and GLM."""

from dataclasses import dataclass

from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.ops import Ops, V, normed
from intel_spec.models.layers.weights import Linear, Norm


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """The cache holds one head: a token's `key`, which turns, and its latent `value`.

    No head's own keys or values are ever made. Its query is taken into the latent space, and its
    result out of it. `query` gives the part of each head's query that turns.
    """

    bottleneck: Linear | None  # through which the queries come, with its norm
    bottleneck_norm: Norm | None
    still_query: Linear  # the rest of each head's query
    into_latent: Linear  # a stack, with a matrix for each head
    out_of_latent: Linear

    @property
    def heads(self) -> int:
        return self.into_latent.stack[0]

    @property
    def kv_heads(self) -> int:
        return 1

    def mix(self, ops: Ops[V], x: V) -> V:
        asked = ops.linear(self.bottleneck, x) if self.bottleneck else x
        new = self.keys_and_values(ops, x)
        asked = normed(ops, self.bottleneck_norm, asked)
        turning, still = (ops.linear(each, asked) for each in (self.query, self.still_query))
        queries = ops.join(turning, ops.linear_by_head(self.into_latent, still), self.heads)
        mixed = ops.attend(self, ops.rotate(self, queries), new)
        latent = ops.slice(mixed, self.key.outputs, self.value.outputs, self.heads)
        return ops.linear_by_head(self.out_of_latent, latent)

    def keys_and_values(self, ops: Ops[V], x: V) -> tuple[V, V]:
        key, latent = (ops.linear(each, x) for each in (self.key, self.value))
        both = ops.rotate(self, ops.join(key, normed(ops, self.value_norm, latent)))
        return both, both
