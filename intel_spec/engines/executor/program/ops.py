"""The executor's operations, which csrc/executor/program.hpp describes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, assert_never

from intel_spec.engines.executor.packed.coarse import REFINED
from intel_spec.engines.executor.packed.packing import Packed
from intel_spec.engines.executor.program.buffers import Step, Value, allocate, fold_sums
from intel_spec.engines.executor.program.layout import Layout
from intel_spec.hardware.seats import Seat
from intel_spec.kernels.executor import MASKS, NONE, Program, Team
from intel_spec.models.layers.attention import Attention, Rope, Sharpening
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.delta_net import DeltaNet
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Activation, Experts, Limited
from intel_spec.models.layers.indexed_attention import IndexedAttention
from intel_spec.models.layers.mamba import Mamba
from intel_spec.models.layers.ngrams import NgramTable
from intel_spec.models.layers.ops import Ops
from intel_spec.models.layers.weights import Linear, Norm, Vector

_OPERANDS = "input", "other", "third"


@dataclass(frozen=True)
class ExecutorModel:
    """A description with its packed weights, and how the executor is to run it."""

    description: Description
    packed: Packed
    instruction_set: str
    threads: int
    has_byte_inputs: bool = True  # whether 8-bit weights meet mostly bytes, and not words
    seats: tuple[Seat, ...] = ()  # of the threads, if their cores are not all alike
    skipped: frozenset[int] = frozenset()  # blocks that do not run, but keep their cache
    is_long: bool = False  # whether it takes the long frequencies of LongRoPE

    @functools.cached_property
    def team(self) -> Team:
        return Team.seated(self.seats) if self.seats else Team(self.threads)


class ExecutorOps(Ops[Value]):
    """Notes each operation of a forward pass, and makes a program of them."""

    def __init__(self, model: ExecutorModel, layout: Layout) -> None:
        self._model, self._packed, self._layout = model, model.packed, layout
        self._steps: list[Step] = []
        self._angles: dict[tuple[Rope, int], Value] = {}
        self._new: dict[Attention, tuple[Value, Value]] = {}
        self._reordered: dict[tuple[object, ...], Value] = {}
        self._routes: Value | None = None  # of the latest experts

    def program(self, results: Sequence[Value]) -> tuple[Program, list[int]]:
        """Also returns the buffer of each result."""
        operations, buffers, places = allocate(fold_sums(self._steps, results), results)
        blobs = self._packed.blob, self._packed.lender.blob if self._packed.lender else None
        parts = operations, buffers, self._layout.shapes, *blobs
        return Program(self._model.instruction_set, *parts), places

    def given(self, width: int) -> Value:
        """Gives the states that come with a head's tokens."""
        return self._emit("Insert", Value(width))

    def embed(self, table: Linear) -> Value:
        return self._restored(
            table, self._emit("Embed", Value(table.inputs), **self._packed.matrix(table))
        )

    def embed_beside(self, table: Linear, token: Literal["second", "next"]) -> Value:
        """A pass names its second tokens as it would name n-grams."""
        assert token == "second"
        fields = self._packed.matrix(table) | {"size": table.inputs, "count": 1, "state": 0}
        return self._restored(table, self._emit("EmbedNgrams", Value(table.inputs), **fields))

    def embed_ngrams(self, table: NgramTable) -> Value:
        tables, stack = self._model.description.ngram_tables, table.rows
        first = sum(len(each.sizes) for each in tables[: tables.index(table)])
        fields = {"size": stack.inputs, "count": stack.stack[0], "state": first}
        return self._emit("EmbedNgrams", Value(table.width), **self._packed.matrix(stack), **fields)

    def insert(self, embeddings: Value) -> Value:
        return self._update("Insert", embeddings)

    def linear(self, matrix: Linear, x: Value) -> Value:
        if matrix.stack:
            assert self._routes
            return self._by_routes(matrix, x, self._routes)
        fields = self._product(matrix, x)
        if matrix == self._model.description.output and (coarse := self._packed.coarse_head):
            rough = self._emit("Product", _like(x, coarse["rows"]), **fields | coarse)
            return self._update("Refine", rough, size=REFINED, **fields)
        return self._emit("Product", _like(x, fields["rows"]), **fields)

    def linear_by_head(self, stack: Linear, x: Value) -> Value:
        routes = self._emit("Count", _like(x, 2 * (x.width // stack.inputs)))
        return self._by_routes(stack, x, routes if stack.stack else self.scale(routes, 0))

    def norm(self, norm: Norm, x: Value) -> Value:
        kind = "LayerNorm" if norm.is_centred else "RmsNorm"
        bias = self._packed.vector(f"{norm.name}.bias") if norm.is_centred else NONE
        weights = {"weights": self._packed.vector(norm.name), "bias": bias, "count": norm.groups}
        return self._emit(
            kind, _like(x), x, input=x, size=norm.size, factor=norm.epsilon, **weights
        )

    def activate(self, kind: Activation, gates: Value, ups: Value | None) -> Value:
        match kind:
            case Limited(slope, limit):
                assert ups
                return self._update("LimitedGate", ups, input=gates, factor=slope, cap=limit)
            case "silu":
                return self._update("Gate", ups, input=gates) if ups else self.gate(gates, gates)
            case "gelu":
                gates = self._update("Gelu", gates)
                return self.multiply(ups, gates) if ups else gates
            case "squared relu":
                gates = self._update("SquaredRelu", gates)
                return self.multiply(ups, gates) if ups else gates
            case _:
                assert_never(kind)

    def gate(self, x: Value, gates: Value) -> Value:
        return self._update("SigmoidGate", x, input=gates)

    def rotate(self, layer: Attention, heads: Value) -> Value:
        return self._turn(layer, heads, layer.head_size)

    def sharpen(self, sharpening: Sharpening, queries: Value) -> Value:
        return self._update("Sharpen", queries, factor=sharpening.rate, size=sharpening.period)

    def attend(self, layer: Attention, queries: Value, new: tuple[Value, Value] | None) -> Value:
        fields: dict[str, Any] = {"window": layer.window, "factor": layer.scale, "cap": layer.cap}
        fields |= {"mask": MASKS.index(layer.mask), "bias": self._vector(layer.sinks)}
        if new:
            fields["other"], fields["third"] = self._new[layer] = new
        cache = self._cache(layer)
        return self._emit("Attend", _like(queries), input=queries, cache=cache, **fields)

    def attend_by_index(
        self,
        layer: IndexedAttention,
        queries: Value,
        new: tuple[Value, Value],
        index: tuple[Value, Value],
    ) -> Value:
        own, cache = layer.indexer, self._cache(layer)
        asking = self._turn(layer, index[0], own.head_size)
        keys = self._turn(layer, index[1], own.head_size, own.group - 1)
        self.remember(layer, *new)
        self._update("Remember", keys, input=keys, cache=cache + 1)
        fields = {"cache": cache, "size": own.group, "count": own.chosen, "factor": layer.scale}
        return self._emit("AttendByIndex", _like(queries), input=queries, other=asking, **fields)

    def remember(self, layer: Attention, keys: Value, values: Value) -> None:
        self._update("Remember", keys, input=values, cache=self._cache(layer))

    def new_keys(self, layer: Attention) -> tuple[Value, Value]:
        return self._new[layer]

    def convolve(self, layer: Convolution, x: Value) -> Value:
        fields = {"weights": self._vector(layer.weights), "bias": self._vector(layer.bias)}
        fields |= self._layout.offsets[layer.state]
        return self._emit("Convolve", _like(x), input=x, size=layer.taps, **fields)

    def delta_rule(self, layer: DeltaNet, joined: Value, times: Value, strengths: Value) -> Value:
        return self._recur("Recur", layer, joined, times, third=strengths, factor=layer.epsilon)

    def scan(self, layer: Mamba, joined: Value, times: Value) -> Value:
        return self._recur("Scan", layer, joined, times)

    def experts(self, layer: Experts, asked: Value, given: Value) -> Value:
        scores = self.scale(self.linear(layer.router, asked), layer.router_scale)
        fields = {"normalizes": layer.normalizes, "weights": self._vector(layer.scales)}
        self._routes = routes = _like(scores, 2 * layer.chosen)
        kind, bias = "RouteBySigmoid" if layer.has_sigmoid else "Route", layer.preferences
        self._emit(kind, routes, input=scores, size=layer.chosen, bias=self._vector(bias), **fields)
        results = layer.each.forward(self, given)
        return self._emit("Combine", _like(given), input=results, third=routes)

    def add(self, x: Value, y: Value, factor: float = 1.0) -> Value:
        return self._update("Add", x, input=y, factor=factor)

    def multiply(self, x: Value, y: Value) -> Value:
        return self._update("Multiply", x, input=y)

    def agree(self, x: Value, y: Value, heads: int) -> Value:
        return self._emit("Agree", _like(x, heads), input=x, other=y, size=x.width // heads)

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self._emit("Scale", _like(x), x, input=x, factor=factor)

    def weigh(self, x: Value, factors: Vector) -> Value:
        return self._update("Weigh", x, weights=self._vector(factors), count=factors.shape[0])

    def cap(self, x: Value, limit: float) -> Value:
        return self._update("Cap", x, cap=limit)

    def slice(self, x: Value, start: int, width: int, heads: int = 1) -> Value:
        return self._emit("Slice", _like(x, heads * width), input=x, size=start, count=heads)

    def join(self, first: Value, second: Value, heads: int = 1) -> Value:
        output = _like(first, first.width + second.width)
        return self._emit("Join", output, input=first, other=second, count=heads)

    def pick(self, x: Value) -> Value:
        return x if x.is_picked else self._emit("Pick", Value(x.width, True), input=x)

    def _restored(self, table: Linear, rows: Value) -> Value:
        if not (fields := self._packed.reordering(table)):
            return rows
        rows = self._update("Hadamard", rows, size=fields.pop("block"))  # which is its own inverse
        return self._emit("Reorder", _like(rows), input=rows, **fields)

    def _recur(
        self, kind: str, layer: DeltaNet | Mamba, joined: Value, times: Value, **fields: Any
    ) -> Value:
        fields |= {"weights": self._vector(layer.rates), "bias": self._vector(layer.time_biases)}
        fields |= {"count": layer.key_heads, "size": layer.key_size}
        fields |= self._layout.offsets[layer.state]
        output = _like(joined, layer.gate.outputs)
        return self._emit(kind, output, input=joined, other=times, **fields)

    def _product(self, matrix: Linear, x: Value) -> dict[str, Any]:
        bias = self._packed.bias(matrix) if matrix.has_bias else NONE
        fields = {"bias": bias, "has_byte_inputs": self._model.has_byte_inputs}
        return self._packed.matrix(matrix) | fields | {"input": self._as_stored(matrix, x)}

    def _by_routes(self, stack: Linear, x: Value, routes: Value) -> Value:
        fields = self._product(stack, x) | {"size": stack.inputs, "count": math.prod(stack.stack)}
        return self._emit(
            "Experts", _like(x, routes.width // 2 * stack.rows), third=routes, **fields
        )

    def _turn(self, layer: Attention, heads: Value, size: int, lag: int = 0) -> Value:
        """Turns them as if they lay `lag` positions earlier."""
        rope = layer.rope
        assert rope
        if (rope, lag) not in self._angles:
            number, place = self._model.description.rope_holder(layer), self._packed.vector
            name = "long_rope" if self._model.is_long and rope.long_frequencies else "rope"
            axes = place(f"axes.{number}") if rope.axes else NONE
            fields = {"weights": place(f"{name}.{number}"), "bias": axes, "factor": rope.factor}
            angles = Value(4 * len(rope.frequencies))
            self._angles[rope, lag] = self._emit("Angles", angles, size=lag, **fields)
        return self._update("Rotate", heads, input=self._angles[rope, lag], size=size)

    def _as_stored(self, matrix: Linear, x: Value) -> Value:
        """Gives the inputs as the matrix's columns expect them. Its siblings share the work."""
        if not (fields := self._packed.reordering(matrix)):
            return x
        if (key := (x, *fields.values())) not in self._reordered:
            block = fields.pop("block", None)
            x = self._emit("Reorder", _like(x), input=x, **fields)
            self._reordered[key] = self._update("Hadamard", x, size=block) if block else x
        return self._reordered[key]

    def _cache(self, layer: Attention) -> int:
        return self._layout.caches[self._model.description.holder_of(layer)]

    def _vector(self, vector: Vector | None) -> int:
        return self._packed.vector(vector.name) if vector else NONE

    def _update(self, kind: str, x: Value, **fields: Any) -> Value:
        output = self._emit(kind, _like(x), **fields)
        self._steps[-1].updates = x
        return output

    def _emit(
        self, kind: str, output: Value, replaces: Value | None = None, /, **fields: Any
    ) -> Value:
        operands = {name: fields.pop(name) for name in _OPERANDS if name in fields}
        self._steps.append(Step(kind, output, operands, fields, None, replaces))
        return output


def _like(x: Value, width: int | None = None) -> Value:
    """Makes a value with the same rows."""
    return Value(width or x.width, x.is_picked)
