"""A model as plain data: its sizes, its blocks, and the names of their weights."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import takewhile
from typing import Any, Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Linear:
    """Multiplies by a checkpoint's matrix, or by some rows of one that holds several."""

    name: str  # of its module, as in model.layers.0.self_attn.q_proj
    inputs: int
    rows: int
    has_bias: bool = False
    part: range | tuple[int, ...] | None = None  # the rows that it takes, if not all
    tied_to: str | None = None  # the module whose matrix it shares
    stack: tuple[int, ...] = ()  # the number of experts, if each has such a matrix
    keeps_floats: bool = False  # as one does that is small and makes choices, such as a router
    is_borrowed: bool = False  # by a drafting head, from its target

    @property
    def taken(self) -> range | tuple[int, ...]:
        return self.part or range(self.rows)

    @property
    def outputs(self) -> int:
        return len(self.taken)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stack, self.rows, self.inputs


@dataclass(frozen=True)
class Vector:
    """Any other few numbers of a checkpoint."""

    name: str  # of its tensor
    shape: tuple[int, ...]
    is_logarithm: bool = False  # of what is used


@dataclass(frozen=True)
class Norm:
    name: str
    size: int
    epsilon: float
    offset: float = 0.0  # that is added to the checkpoint's weights
    is_centred: bool = False  # as a LayerNorm is, which also has a bias
    has_weights: bool = True


@dataclass(frozen=True)
class Rope:
    """Turns the first elements of each head, pairing each with the one half their number away."""

    frequencies: tuple[float, ...]  # one for each pair
    factor: float = 1.0  # of the cosines and sines
    axes: tuple[int, ...] = ()  # whether each pair follows an image's time, height or width
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for a text past its short context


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
    value_norm: Norm | None = None
    gate: Linear | None = None  # whose sigmoid weighs the heads' results
    sinks: Vector | None = None  # one more score for each head, which has no value
    source: int | None = None  # the earlier block that makes its keys and values, if one does
    # What a query sees of its own pass: the tokens up to itself, all of them, or none.
    sight: Literal["past", "block", "cache"] = "past"

    @property
    def heads(self) -> int:
        return self.query.outputs // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.key.outputs // self.head_size


@dataclass(frozen=True)
class Convolution:
    """Gives each channel a weighted sum of its last few inputs."""

    weights: Vector  # [channel, 1, tap]
    bias: Vector | None = None

    @property
    def channels(self) -> int:
        return self.weights.shape[0]

    @property
    def taps(self) -> int:
        return self.weights.shape[-1]


@dataclass(frozen=True)
class ShortConvolution:
    """Computes output(after * convolution(before * value))."""

    before: Linear
    after: Linear
    value: Linear
    convolution: Convolution
    output: Linear


@dataclass(frozen=True)
class DeltaNet:
    """Each head keeps a matrix from keys to values, which every token fades and then corrects."""

    joined: Linear  # the queries, keys and values, which pass through the convolution and SiLU
    gate: Linear  # whose SiLU weighs the normalized results
    times: Linear  # with the next two vectors, these give each head's fading
    strengths: Linear  # of each head's correction
    time_biases: Vector
    rates: Vector
    convolution: Convolution
    norm: Norm
    output: Linear
    key_heads: int  # each serves some neighbouring heads
    key_size: int
    epsilon: float = 1e-6  # in the lengths of queries and keys

    @property
    def heads(self) -> int:
        return self.times.rows

    @property
    def value_size(self) -> int:
        return self.norm.size


@dataclass(frozen=True)
class Limited:
    """Computes (up + 1) * gate * sigmoid(slope * gate), with both first held to the limit."""

    slope: float
    limit: float


Activation = Literal["silu", "gelu"] | Limited  # GELU is in its tanh form


@dataclass(frozen=True)
class FeedForward:
    """Computes down(activation(gate) * up), or with no gate down(activation(up))."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation


@dataclass(frozen=True)
class Experts:
    """Sums the few feed-forwards that the router scores best, by their shares of its softmax."""

    router: Linear
    chosen: int
    each: FeedForward  # of stacks
    normalizes: bool = True  # whether the chosen shares are made to sum to 1
    shared: FeedForward | None = None  # which every token adds
    shared_gate: Linear | None = None  # whose sigmoid weighs that
    # The rest are Gemma 4's. The first two take the place of the block's norm.
    before_router: Norm | None = None
    before: Norm | None = None
    after: Norm | None = None
    after_shared: Norm | None = None
    router_scale: float = 1.0
    scales: Vector | None = None  # of each expert's share

    @property
    def alternating(self) -> Linear | None:
        """Gives the stack whose rows are gates and ups in turns, as gpt-oss has in graphs too."""
        if not isinstance(self.each.activation, Limited):
            return None
        up = self.each.up
        return replace(up, name=up.name.replace("up_proj", "gate_up_proj"), rows=2 * up.rows)


@dataclass(frozen=True)
class LayerInputs:
    """Gives each block a small embedding: the mean of a looked-up one and a projected one."""

    embedding: Linear
    projection: Linear
    norm: Norm  # of each block's part of the projection


@dataclass(frozen=True)
class LayerInput:
    """Adds norm(output(activation(gate) * the block's own embedding)) to the hidden state."""

    gate: Linear
    output: Linear
    norm: Norm
    activation: Activation


Mixer = Attention | ShortConvolution | DeltaNet


@dataclass(frozen=True)
class Block:
    """Adds its mixer's result to the hidden state, and then its feed-forward's."""

    before_mixer: Norm
    mixer: Mixer
    before_feed_forward: Norm
    feed_forward: FeedForward | Experts
    after_mixer: Norm | None = None
    after_feed_forward: Norm | None = None
    layer_input: LayerInput | None = None
    scale: Vector | None = None  # of the hidden state that it leaves


@dataclass(frozen=True)
class Tap:
    """Something that a block computes for each token, and that a drafting head reads."""

    block: int
    # "normed" is the last block's output after the final norm. Keys are as the cache holds them.
    part: Literal["output", "normed", "keys", "values"] = "output"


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
    layer_inputs: LayerInputs | None = None

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    @property
    def width(self) -> int:
        return self.final_norm.size

    @property
    def embeddings(self) -> list[Linear]:
        """Lists the tables that it holds itself."""
        tables = [self.embedding, *([self.layer_inputs.embedding] if self.layer_inputs else [])]
        return [each for each in tables if not each.is_borrowed]

    @property
    def matrices(self) -> list[Linear]:
        """Lists all that it multiplies by and holds itself."""
        return self.linears() + [self.head] * (not self.head.is_borrowed)

    @property
    def attentions(self) -> dict[int, Attention]:
        """Gives them by the numbers of their blocks."""
        return {n: b.mixer for n, b in enumerate(self.blocks) if isinstance(b.mixer, Attention)}

    @property
    def is_recurrent(self) -> bool:
        return len(self.attentions) < len(self.blocks)

    def linears(self) -> list[Linear]:
        """Lists all but the embeddings and the head, about as a pass reads them."""
        edges = *self.embeddings, self.head
        return [each for each in self.parts(Linear) if not (each in edges or each.is_borrowed)]

    def tapped_width(self, taps: Iterable[Tap]) -> int:
        return sum(
            self.attentions[tap.block].key.outputs if tap.part in ("keys", "values") else self.width
            for tap in taps
        )

    def parts(self, kind: type[T]) -> list[T]:
        """Lists each part of this kind once, such as each Norm."""
        return list(dict.fromkeys(each for each in self._parts if isinstance(each, kind)))

    @functools.cached_property
    def _parts(self) -> list[Any]:
        return list(_within(self))


def _within(whole: Any) -> Iterator[Any]:
    for value in (getattr(whole, each.name) for each in fields(whole)):
        for part in takewhile(is_dataclass, value if isinstance(value, tuple) else [value]):
            yield part
            yield from _within(part)
