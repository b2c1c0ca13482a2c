"""A whole model as plain data, with its forward pass."""

import functools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import takewhile
from typing import Any, Literal, TypeVar, assert_never

from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.block import Block, Mixer
from intel_spec.models.layers.layer_inputs import LayerInputs
from intel_spec.models.layers.ngrams import NgramTable
from intel_spec.models.layers.ops import Ops, V, normed, repeated
from intel_spec.models.layers.pairing import Pairing
from intel_spec.models.layers.states import Recurrent, State
from intel_spec.models.layers.streams import StreamGates
from intel_spec.models.layers.weights import Linear, Norm

T = TypeVar("T")
Writes = Literal["tokens", "blocks", "pairs"]


@dataclass(frozen=True)
class Tap:
    """Something that a block computes for each token, and that a drafting head reads."""

    block: int
    # "normed" is the last block's output after the final norm. Keys are as the cache holds them.
    # Where a model has several streams, the output is their mean.
    part: Literal["output", "streams", "normed", "keys", "values"] = "output"


@dataclass(frozen=True)
class Diffusion:
    """A token sees all of its block, and its logits are for its own position."""

    block: int  # tokens
    mask: int  # the token that stands for one that is not yet written


@dataclass(frozen=True)
class Description:
    """A language model, from its embeddings through its blocks to its logits."""

    embedding: Linear  # a row for each token
    blocks: tuple[Block, ...]
    final_norm: Norm
    output: Linear
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    layer_inputs: LayerInputs | None = None
    embedding_norm: Norm | None = None
    final_gates: StreamGates | None = None  # which make one stream of those of the final norm
    diffusion: Diffusion | None = None
    pairing: Pairing | None = None

    def forward(
        self, ops: Ops[V], taps: Sequence[Tap] = (), skipped: Container[int] = ()
    ) -> list[V]:
        """Gives the logits of the picked tokens, and then each tap for all tokens."""
        x = repeated(ops, ops.insert(self.embedded(ops)), self.final_norm.groups)
        layer, outputs = self.layer_inputs, {}
        inputs = (layer, layer.forward(ops, x)) if layer else None
        numbers = [number for number in range(len(self.blocks)) if number not in skipped]
        for number in numbers:
            own = inputs[0].of_block(ops, inputs[1], number) if inputs else None
            picks = number == numbers[-1] and all(tap.block != number for tap in taps)
            x = outputs[number] = self.blocks[number].forward(ops, x, picks, own)
        tapped = [self._tapped(ops, tap, outputs[tap.block]) for tap in taps]
        return [self.logits(ops, self.final(ops, ops.pick(x))), *tapped]

    def embedded(self, ops: Ops[V]) -> V:
        rows = self.pairing.fold(ops, self.embedding) if self.pairing else ops.embed(self.embedding)
        return ops.scale(normed(ops, self.embedding_norm, rows), self.embedding_scale)

    def final(self, ops: Ops[V], x: V) -> V:
        x = ops.norm(self.final_norm, x)
        return self.final_gates.read(ops, x) if self.final_gates else x

    def logits(self, ops: Ops[V], x: V) -> V:
        logits = ops.scale(ops.linear(self.output, x), self.logit_scale)
        return ops.cap(logits, self.logit_cap) if self.logit_cap else logits

    def _tapped(self, ops: Ops[V], tap: Tap, output: V) -> V:
        match tap.part:
            case "output":
                return self.final_gates.mean(ops, output) if self.final_gates else output
            case "streams":
                return output
            case "normed":
                return self.final(ops, output)
            case "keys" | "values":
                return ops.new_keys(self.attentions[tap.block])[tap.part == "values"]
            case _:
                assert_never(tap.part)

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    @property
    def width(self) -> int:
        return self.final_norm.size

    @property
    def depth(self) -> int:
        """Counts its layers as its checkpoint does."""
        return sum(block.layers for block in self.blocks)

    @property
    def embeddings(self) -> list[Linear]:
        """Lists the tables that it holds itself."""
        tables = [self.embedding, *([self.layer_inputs.embedding] if self.layer_inputs else [])]
        tables += (each.rows for each in self.ngram_tables)
        return [each for each in tables if not each.is_borrowed]

    @functools.cached_property
    def ngram_tables(self) -> list[NgramTable]:
        return self.parts(NgramTable)

    @property
    def matrices(self) -> list[Linear]:
        """Lists all that it multiplies by and holds itself."""
        return self.linears() if self.output.is_borrowed else [*self.linears(), self.output]

    @functools.cached_property
    def attentions(self) -> dict[int, Attention]:
        """Gives them by the numbers of their blocks."""
        return {n: b.mixer for n, b in enumerate(self.blocks) if isinstance(b.mixer, Attention)}

    @functools.cached_property
    def numbers(self) -> dict[Mixer, int]:
        """Gives the number of each mixer's block. PIPO's own comes last."""
        blocks = [*self.blocks, *([self.pairing.block] if self.pairing else [])]
        return {block.mixer: number for number, block in enumerate(blocks)}

    def rope_holder(self, layer: Attention) -> int:
        """Gives the number of the block under which its frequencies are stored."""
        return self.numbers[layer]

    def holder_of(self, layer: Attention) -> int:
        """Gives the number of the block whose keys and values it reads."""
        return self.numbers[layer] if layer.source is None else layer.source

    @property
    def states(self) -> list[State]:
        return [state for block in self.blocks for state in block.states()]

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(state, Recurrent) for state in self.states)

    def linears(self) -> list[Linear]:
        """Lists all but the embeddings and the head, about as a pass reads them."""
        edges = *self.embeddings, self.output
        return [each for each in self.parts(Linear) if not (each in edges or each.is_borrowed)]

    def tapped_width(self, taps: Iterable[Tap]) -> int:
        widths = {"output": self.width, "normed": self.width, "streams": self.final_norm.width}
        return sum(widths.get(tap.part) or self.attentions[tap.block].key.outputs for tap in taps)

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
