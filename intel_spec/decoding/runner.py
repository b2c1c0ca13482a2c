"""What the loop needs of a model on a device."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import ModelError

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Slot = int
Ranking = list[tuple[int, float]]  # columns with their probabilities, the best first

# The cache that a sequence may take beyond its text: a draft, and the rest of a page.
SLOT_SLACK = 64
# The same for a diffusion model, whose draft is copies of blocks. Every size of block divides it.
MOST_BLOCK_TOKENS = 192


@dataclass(eq=False)
class EncoderInput:
    """One window of audio, or one text, for an encoder-decoder."""

    features: NDArray[Any]
    expected_tokens: int | None = None  # in the answer, if the input tells
    states: dict[bytes, Floats] = field(default_factory=dict)  # by encoder, so that equals share
    seconds: float = 0.0  # that encoders have spent on it


@dataclass(frozen=True)
class Feed:
    """Tokens to write into a slot's cache from position `start`.

    Whatever the cache held from there on is forgotten, so a rollback is a lower `start`.
    """

    slot: Slot
    start: int
    tokens: Sequence[int]  # if limits.embeds, some may be Embedded
    num_logits: int = 1  # for this many of the last tokens
    # If limits.trees: the index of the token that each follows, or -1 for the cached ones.
    parents: Sequence[int] | None = None
    # No rollback is expected to go below this position, by default that of the first logits.
    # One that does is still right, but a ResumingRunner then reads some tokens again.
    # The pieces of a prompt give the length of the whole, which LongRoPE's positions depend on.
    committed: int | None = None
    # For a diffusion model: whether each token sees each other one. All see the cached ones.
    mask: NDArray[np.bool_] | None = None

    def piece(self, begin: int, end: int) -> "Feed":
        """Some of its tokens, with those of its logits that fall among them."""
        if begin == 0 and end >= len(self.tokens):
            return self
        tokens = self.tokens[begin:end]
        num_logits = begin + len(tokens) - max(begin, len(self.tokens) - self.num_logits)
        return Feed(self.slot, self.start + begin, tokens, max(0, num_logits), None, self.committed)


@dataclass(frozen=True)
class Limits:
    """Limits say what a runner can do, and how much it can hold."""

    context: int  # the longest sequence
    vocabulary: int  # ids below this may be fed
    widths: tuple[int, ...] = ()  # under static shapes, what a short feed is padded up to
    slots: int | None = None  # the most that may be open at once
    chunk: int | None = None  # the longest prompt worth one pass; None if it must come whole
    forks: bool = False  # whether it is a ForkingRunner
    trees: bool = False  # whether it is a TreeRunner
    resumes: bool = False  # whether it is a ResumingRunner
    rolls_back: bool = True  # whether it can take guesses back without reading all again
    own_prefixes: bool = False  # whether its device reuses earlier prompts, whoever sent them
    embeds: bool = False  # whether it takes Embedded tokens
    token_bytes: int = 0  # of a cache that grows
    slot_tokens: int = 0  # what a slot's recurrent states take of that cache, whatever its length
    cache_tokens: int | None = None  # the most that it may grow to
    # A text past this length is read again with other positions (LongRoPE), so its cache serves
    # only texts on the same side, and no draft may lead across.
    short_context: int | None = None
    writes: Literal["tokens", "blocks", "pairs"] = "tokens"  # which decides the kind of Generation

    def is_long(self, length: int) -> bool:
        return self.short_context is not None and length > self.short_context


@dataclass
class Counters:
    """What static shapes have cost since the runner was loaded."""

    padded_tokens: int = 0
    compilations: int = 0


class Logits(Protocol):
    """Rows of logits, which stay on their device until `row` asks for one."""

    def best(self, row: int) -> int:
        """The column of the largest logit, and the first of equals."""

    def confidence(self, row: int) -> float:
        """The probability of the best column."""

    def top(self, row: int, count: int) -> Ranking:
        """The best few columns."""

    def row(self, row: int) -> Floats:
        """The whole row. The caller must not change it."""


class Runner(Protocol):
    """One compiled model and its cache. Not thread-safe."""

    limits: Limits
    counters: Counters

    def open(self, encoder_input: EncoderInput | None = None) -> Slot: ...

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        """Runs feeds of any lengths, at most one for each slot."""

    def release(self, slot: Slot) -> None: ...

    def warm_up(self) -> None:
        """Compiles every shape that a later pass could need."""


@runtime_checkable
class ForkingRunner(Protocol):
    """This runner lets slots share their beginnings."""

    def fork(self, slot: Slot, length: int) -> Slot:
        """A new slot that starts with the first `length` tokens of another."""


@runtime_checkable
class TreeRunner(Protocol):
    """This runner takes feeds whose tokens form a tree."""

    def keep_path(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        """After a tree: moves what the cache holds at these places to `start` and on."""


@runtime_checkable
class ResumingRunner(Protocol):
    """This runner forgets old tokens, or folds them into a state, so it cannot resume anywhere."""

    def resumable(self, slot: Slot, length: int) -> int:
        """The longest prefix, up to `length`, after which the slot or a fork of it can go on."""

    def remember_after(self, tokens: Collection[int]) -> None:
        """Names the tokens that end a turn, where a later prompt is likely to branch off."""


@dataclass(frozen=True)
class HostLogits:
    """These logits are an array in the host's memory."""

    values: Floats  # [rows, vocabulary]

    def best(self, row: int) -> int:
        return int(self.values[row].argmax())

    def confidence(self, row: int) -> float:
        return self.top(row, 1)[0][1]

    def top(self, row: int, count: int) -> Ranking:
        values = self.values[row]
        weights = np.exp(values - values.max())
        total = float(weights.sum())
        return [(column, float(weights[column]) / total) for column in largest(values, count)]

    def row(self, row: int) -> Floats:
        return self.values[row, :]


def ancestors(parents: Sequence[int]) -> NDArray[np.bool_]:
    """Row n marks the tokens of a tree that token n sees."""
    seen = np.eye(len(parents), dtype=np.bool_)
    for node, parent in enumerate(parents):
        if parent >= 0:
            seen[node] |= seen[parent]
    return seen


def largest(values: NDArray[Any], count: int) -> list[int]:
    """For so few, this is several times faster than a partition."""
    values, places = values.copy(), []
    for _ in range(min(count, len(values))):
        places.append(int(values.argmax()))
        values[places[-1]] = -np.inf
    return places


class NotFiniteError(ModelError):
    """This error says that a model's logits have no best token."""

    def __init__(self, name: str = "The model") -> None:
        super().__init__(
            f"{name} gives logits that are not numbers, so its weights are damaged or overflow. "
            "`intel-spec check` verifies a bundle's files. Export or download the model again."
        )


def is_finite(logits: Logits, row: int) -> bool:
    """Whether the row has a best token. One NaN spoils its maximum, and its softmax."""
    is_here = isinstance(logits, HostLogits)  # a device has computed the softmax already
    return math.isfinite(logits.row(row).max() if is_here else logits.confidence(row))


def readable(tokens: Iterable[int], vocabulary: int) -> list[int]:
    """A padded target may pick an id that its draft lacks. Any stand-in only costs guesses.

    An Embedded token becomes its placeholder, since its embedding is the target's own.
    """
    return [int(token) if token < vocabulary else 0 for token in tokens]


def sigmoid(logit: float) -> float:
    """In this form it cannot overflow."""
    return (1 + math.tanh(logit / 2)) / 2


def log_softmax(rows: Floats) -> Floats:
    shifted = rows - rows.max(axis=-1, keepdims=True)
    chances: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return chances
