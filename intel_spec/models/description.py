"""A model as plain data: its sizes, its blocks, and the names of their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Linear:
    """Multiplies by a checkpoint's matrix, or by some rows of one that holds several."""

    name: str  # of its module, as in model.layers.0.self_attn.q_proj
    inputs: int
    rows: int
    has_bias: bool = False
    part: range | None = None  # the rows that it takes, if not all
    tied_to: str | None = None  # the module whose matrix it shares

    @property
    def taken(self) -> range:
        return self.part or range(self.rows)

    @property
    def outputs(self) -> int:
        return len(self.taken)


@dataclass(frozen=True)
class Norm:
    name: str
    size: int
    epsilon: float
    offset: float = 0.0  # that is added to the checkpoint's weights
    is_centred: bool = False  # as a LayerNorm is, which also has a bias


@dataclass(frozen=True)
class Rope:
    """Turns the first elements of each head, pairing each with the one half their number away."""

    frequencies: tuple[float, ...]  # one for each pair
    factor: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class Attention:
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

    @property
    def heads(self) -> int:
        return self.query.outputs // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.key.outputs // self.head_size


@dataclass(frozen=True)
class FeedForward:
    """Computes down(activation(gate) * up), or with no gate down(activation(up))."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Literal["silu", "gelu"]  # GELU is in its tanh form


@dataclass(frozen=True)
class Block:
    """Adds its mixer's result to the hidden state, and then its feed-forward's."""

    before_mixer: Norm
    mixer: Attention
    before_feed_forward: Norm
    feed_forward: FeedForward
    after_mixer: Norm | None = None
    after_feed_forward: Norm | None = None


@dataclass(frozen=True)
class Description:
    embedding: Linear  # a row for each token
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: Linear
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what a mixer or a feed-forward adds
    logit_scale: float = 1.0
    logit_cap: float = 0.0

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(filter(None, (block.mixer.rope for block in self.blocks))))

    def linears(self) -> Iterator[Linear]:
        """Yields those of the blocks, in the order in which a pass reads them."""
        for block in self.blocks:
            mixer, feed_forward = block.mixer, block.feed_forward
            yield from (mixer.query, mixer.key, mixer.value, mixer.output)
            yield from filter(None, (feed_forward.gate, feed_forward.up, feed_forward.down))

    def norms(self) -> Iterator[Norm]:
        for block in self.blocks:
            yield from (block.before_mixer, block.before_feed_forward)
            yield from filter(None, (block.mixer.query_norm, block.mixer.key_norm))
            yield from filter(None, (block.after_mixer, block.after_feed_forward))
        yield self.final_norm
