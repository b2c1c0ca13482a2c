"""Turns a description into the executor's flat program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from intel_spec.backends.native.coarse import REFINED
from intel_spec.backends.native.packing import Packed
from intel_spec.kernels.executor import NONE, Buffer, CacheShape, Kind, Operation, Program
from intel_spec.models.description import (
    Attention,
    Block,
    Description,
    FeedForward,
    Linear,
    Norm,
    Rope,
)

_UNUSED = dict.fromkeys(("input", "other", "third", "weights", "bias"), NONE)


@dataclass(frozen=True)
class NativeModel:
    description: Description
    packed: Packed
    instruction_set: str
    threads: int
    has_byte_inputs: bool = False  # whether 8-bit weights meet 8-bit activations, and not 16-bit


def build_program(model: NativeModel, taps: Sequence[int] = ()) -> tuple[Program, list[int]]:
    """Also returns the buffers of the logits, and of the hidden state after each tapped block."""
    writer, blocks = _Writer(model), model.description.blocks
    results = writer.model(taps)
    caches = [CacheShape(each.mixer.kv_heads, each.mixer.head_size) for each in blocks]
    parts = writer.operations, writer.buffers, caches, model.packed.blob
    return Program(model.instruction_set, *parts), results


class _Writer:
    """Each method appends operations. All blocks share the buffers, which are named by use."""

    def __init__(self, model: NativeModel) -> None:
        self.operations: list[Operation] = []
        self.buffers: list[Buffer] = []
        self._description, self._packed = model.packed.fit(model.description), model.packed
        self._has_byte_inputs = model.has_byte_inputs
        self._names: dict[tuple[str, int, bool], int] = {}
        self._angles: dict[Rope, int] = {}
        self._width = self._description.embedding.inputs

    def model(self, taps: Sequence[int]) -> list[int]:
        model, hidden, tapped = self._description, self._buffer("hidden", self._width), {}
        self._emit(Kind.EMBED, hidden, **self._packed.matrix(model.embedding))
        self._scale(hidden, model.embedding_scale)
        for number, block in enumerate(model.blocks):
            is_last = number == len(model.blocks) - 1
            hidden = self._block(number, block, hidden, is_last and number not in taps)
            if number in taps:
                tap = self._buffer(f"tap {number}", self._width)
                tapped[number] = self._emit(Kind.SCALE, tap, input=hidden, factor=1)
        picked = self._pick(hidden, "hidden")
        logits = self._head(model.head, self._norm(model.final_norm, picked, picked))
        self._scale(logits, model.logit_scale)
        if model.logit_cap:
            self._emit(Kind.CAP, logits, cap=model.logit_cap)
        return [logits, *(tapped[number] for number in taps)]

    def _head(self, head: Linear, source: int) -> int:
        if not (coarse := self._packed.coarse_head):
            return self._product(head, source, "logits")
        exact, logits = self._weights(head), self._buffer("logits", coarse["rows"], True)
        self._emit(Kind.PRODUCT, logits, input=source, **exact | coarse)
        return self._emit(Kind.REFINE, logits, input=source, size=REFINED, **exact)

    def _block(self, number: int, block: Block, hidden: int, picks: bool) -> int:
        """With `picks`, the tokens that get no logits end once their keys and values are cached."""
        normed = self._buffer("normed", self._width)
        mixed = self._attention(number, block.mixer, self._norm(block.before_mixer, hidden, normed))
        if picks:
            mixed, hidden = self._pick(mixed, "mixed"), self._pick(hidden, "hidden")
            normed = self._buffer("normed", self._width, True)
        self._add_product(block.mixer.output, mixed, block.after_mixer, hidden)
        self._norm(block.before_feed_forward, hidden, normed)
        inner = self._activations(block.feed_forward, normed)
        self._add_product(block.feed_forward.down, inner, block.after_feed_forward, hidden)
        return hidden

    def _pick(self, source: int, name: str) -> int:
        if self.buffers[source].is_picked:
            return source
        output = self._buffer(name, self.buffers[source].width, True)
        return self._emit(Kind.PICK, output, input=source)

    def _attention(self, number: int, mixer: Attention, source: int) -> int:
        queries = self._product(mixer.query, source, "queries")
        keys = self._product(mixer.key, source, "keys")
        values = self._product(mixer.value, source, "values")
        for heads, norm in (queries, mixer.query_norm), (keys, mixer.key_norm):
            if norm:
                self._norm(norm, heads, heads)
            if mixer.rope:
                angles = self._angles_of(number, mixer.rope)
                self._emit(Kind.ROTATE, heads, input=angles, size=mixer.head_size)
        inputs = {"input": queries, "other": keys, "third": values}
        shape = {"cache": number, "window": mixer.window, "factor": mixer.scale, "cap": mixer.cap}
        return self._emit(
            Kind.ATTEND, self._buffer("mixed", mixer.query.outputs), **inputs, **shape
        )

    def _activations(self, feed_forward: FeedForward, source: int) -> int:
        gates = self._product(feed_forward.gate or feed_forward.up, source, "gates")
        ups = self._product(feed_forward.up, source, "ups") if feed_forward.gate else gates
        if feed_forward.activation == "silu":
            return self._emit(Kind.GATE, ups, input=gates)
        self._emit(Kind.GELU, gates)
        return self._emit(Kind.MULTIPLY, ups, input=gates) if feed_forward.gate else gates

    def _add_product(self, linear: Linear, source: int, norm: Norm | None, hidden: int) -> None:
        scale = self._description.residual_scale
        if not norm and scale == 1:  # a product can add to what is there as it goes
            self._emit(Kind.PRODUCT, hidden, input=source, other=hidden, **self._weights(linear))
            return
        result = self._product(linear, source, "normed")
        self._emit(
            Kind.ADD,
            hidden,
            input=self._norm(norm, result, result) if norm else result,
            factor=scale,
        )

    def _product(self, linear: Linear, source: int, name: str) -> int:
        weights = self._weights(linear)
        output = self._buffer(name, weights["rows"], self.buffers[source].is_picked)
        return self._emit(Kind.PRODUCT, output, input=source, **weights)

    def _weights(self, linear: Linear) -> dict[str, int]:
        bias = self._packed.bias(linear) if linear.has_bias else NONE
        return self._packed.matrix(linear) | {
            "bias": bias,
            "has_byte_inputs": self._has_byte_inputs,
        }

    def _norm(self, norm: Norm, source: int, output: int) -> int:
        kind = Kind.LAYER_NORM if norm.is_centred else Kind.RMS_NORM
        bias = self._packed.vector(f"{norm.name}.bias") if norm.is_centred else NONE
        weights = {"weights": self._packed.vector(norm.name), "bias": bias}
        return self._emit(
            kind, output, input=source, size=norm.size, factor=norm.epsilon, **weights
        )

    def _angles_of(self, number: int, rope: Rope) -> int:
        if rope not in self._angles:
            output = self._buffer(f"angles {number}", 4 * len(rope.frequencies))
            weights = self._packed.vector(f"rope.{number}")
            self._angles[rope] = self._emit(
                Kind.ANGLES, output, weights=weights, factor=rope.factor
            )
        return self._angles[rope]

    def _scale(self, buffer: int, factor: float) -> None:
        if factor != 1:
            self._emit(Kind.SCALE, buffer, input=buffer, factor=factor)

    def _buffer(self, name: str, width: int, is_picked: bool = False) -> int:
        if (key := (name, width, bool(is_picked))) not in self._names:
            self._names[key] = len(self.buffers)
            self.buffers.append(Buffer(width, is_picked))
        return self._names[key]

    def _emit(self, kind: Kind, output: int, **fields: Any) -> int:
        self.operations.append(Operation(kind, output, **_UNUSED | fields))
        return output
