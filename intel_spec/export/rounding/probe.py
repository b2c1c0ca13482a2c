"""Runs a float model once over random tokens, to see what each of its matrices is multiplied by.

A model's loud channels, and the directions that all its tokens share, come from its weights and
show on any tokens. The pass holds a part of one matrix at a time, so the model need not fit.
"""

from collections.abc import Mapping
from typing import Literal, assert_never

import numpy as np
from numpy.typing import NDArray

from intel_spec.export.rounding.inputs import Inputs
from intel_spec.models.layers.attention import Attention, Sharpening
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.delta_net import DeltaNet
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Activation, Experts, Limited
from intel_spec.models.layers.indexed_attention import IndexedAttention
from intel_spec.models.layers.mamba import Mamba
from intel_spec.models.layers.ngrams import NgramTable
from intel_spec.models.layers.ops import Ops
from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers.index import TensorIndex
from intel_spec.models.readers.tensors import FLOAT_KINDS, Floats, Tensor, floats_of

_TEXTS, _TOKENS = 4, 128
_COMMON_TOKENS = 200  # a vocabulary lists its common tokens first, so ids follow Zipf's law
_PIECE_WEIGHTS = 1 << 22


def probe(
    description: Description, tensors: Mapping[str, Tensor], first_token: int | None
) -> dict[str, Inputs]:
    """Gives the inputs by the matrices' names. Half of the texts begin with the `first_token`."""
    spread = description.vocabulary / _COMMON_TOKENS + 1
    chances = np.random.default_rng(0).random((_TEXTS, _TOKENS))
    tokens = (_COMMON_TOKENS * (spread**chances - 1)).astype(np.int64)
    if first_token is not None:
        tokens[::2, 0] = first_token
    ops = _WatchingOps(description, tensors, tokens)
    with np.errstate(all="ignore"):  # inputs that overflow are left out
        description.forward(ops)
    return ops.seen


class NumpyOps(Ops[Floats]):
    """Computes whole texts with no cache. A value is [text, token, width]."""

    def __init__(
        self, description: Description, tensors: Mapping[str, Tensor], tokens: NDArray[np.int64]
    ) -> None:
        self._description, self._tensors, self._tokens = description, TensorIndex(tensors), tokens
        self._expert = 0  # whose matrices the stacks stand for
        self._shared = {each.source for each in description.attentions.values()}
        self._new: dict[int, tuple[Floats, Floats]] = {}  # by block, of those that are shared

    def embed(self, table: Linear) -> Floats:
        tensor = self._tensors.matrix(table)
        return floats_of(tensor.kind, tensor.words.reshape(table.shape)[self._tokens])

    def embed_beside(self, table: Linear, token: Literal["second", "next"]) -> Floats:
        return np.roll(self.embed(table), 1, axis=0)  # any other random tokens will do

    def embed_ngrams(self, table: NgramTable) -> Floats:
        tensor, chain = self._tensors.matrix(table.rows), range(-1, self._tokens.shape[1] - 1)
        rows = np.stack([table.look_up((), text, chain) for text in self._tokens])
        words = tensor.words.reshape(-1, table.rows.inputs)[rows]
        return floats_of(tensor.kind, words).reshape(*self._tokens.shape, -1)

    def linear(self, matrix: Linear, x: Floats) -> Floats:
        tensor, own = self._tensors.matrix(matrix), self._expert if matrix.stack else ...
        if tensor.kind not in FLOAT_KINDS:
            self._lacks("weights in MXFP4")
        words, rows = tensor.words.reshape(matrix.shape)[own], np.asarray(matrix.taken)
        flat, step = x.reshape(-1, matrix.inputs), max(1, _PIECE_WEIGHTS // matrix.inputs)
        pieces = (words[rows[first : first + step]] for first in range(0, len(rows), step))
        result = np.hstack([flat @ floats_of(tensor.kind, each).T for each in pieces])
        if matrix.has_bias:
            result += self._tensors.bias(matrix)[own][rows]
        return result.reshape(*x.shape[:-1], -1)

    def linear_by_head(self, stack: Linear, x: Floats) -> Floats:
        results = []
        for self._expert, head in enumerate(np.split(x, stack.stack[0], -1)):
            results.append(self.linear(stack, head))
        return np.concatenate(results, -1)

    def norm(self, norm: Norm, x: Floats) -> Floats:
        runs = x.reshape(-1, norm.size)
        if norm.is_centred:
            runs = runs - runs.mean(1, keepdims=True)
        runs = runs / np.sqrt(np.square(runs).mean(1, keepdims=True) + norm.epsilon)
        if norm.has_weights:
            runs = runs.reshape(-1, norm.width) * self._tensors.norm_weights(norm)
        if norm.is_centred:
            runs += self._tensors.bias(norm)
        return np.asarray(runs.reshape(x.shape))

    def activate(self, kind: Activation, gates: Floats, ups: Floats | None) -> Floats:
        match kind:
            case Limited():
                self._lacks("limited activations")
            case "squared relu":
                return np.asarray(np.maximum(gates, 0) * (gates if ups is None else gates * ups))
            case "silu":
                opening = gates
            case "gelu":
                opening = (8 / np.pi) ** 0.5 * gates * (1 + 0.044715 * gates * gates)
            case _:
                assert_never(kind)
        return self.gate(gates if ups is None else gates * ups, opening)

    def gate(self, x: Floats, gates: Floats) -> Floats:
        return np.asarray(x * _sigmoid(gates).repeat(x.shape[-1] // gates.shape[-1], -1))

    def rotate(self, layer: Attention, heads: Floats) -> Floats:
        assert layer.rope
        angles = np.outer(np.arange(heads.shape[1]), layer.rope.frequencies)[:, None]
        waves = (layer.rope.factor * wave(angles) for wave in (np.cos, np.sin))
        (cosines, sines), pairs = (each.astype(np.float32) for each in waves), angles.shape[-1]
        split = heads.reshape(*heads.shape[:2], -1, layer.head_size)
        first, second, rest = np.split(split, [pairs, 2 * pairs], -1)
        turned = first * cosines - second * sines, second * cosines + first * sines
        return np.concatenate([*turned, rest], -1).reshape(heads.shape)

    def sharpen(self, sharpening: Sharpening, queries: Floats) -> Floats:
        growth = np.log1p(np.arange(queries.shape[1]) // sharpening.period, dtype=np.float32)
        return np.asarray(queries * (1 + sharpening.rate * growth[:, None]))

    def attend(
        self, layer: Attention, queries: Floats, new: tuple[Floats, Floats] | None
    ) -> Floats:
        if layer.sinks:
            self._lacks("attention sinks")
        holder = self._description.holder_of(layer)
        new = new or self._new[holder]
        if holder in self._shared:
            self._new[holder] = new
        texts, tokens, _ = queries.shape
        shape = texts, tokens, layer.kv_heads, -1, layer.head_size
        # [text, key head, its query head, token, element]
        asking, keys, values = (np.moveaxis(each.reshape(shape), 1, 3) for each in (queries, *new))
        scores = asking @ keys.swapaxes(-1, -2) * layer.scale
        scores = self.cap(scores, layer.cap) if layer.cap else scores
        ages = np.subtract.outer(np.arange(tokens), np.arange(tokens))
        scores = np.where((ages >= 0) & (ages < (layer.window or tokens)), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (weights @ values / weights.sum(-1, keepdims=True)).transpose(0, 3, 1, 2, 4)
        return np.asarray(mixed.reshape(queries.shape))

    def attend_by_index(
        self,
        layer: IndexedAttention,
        queries: Floats,
        new: tuple[Floats, Floats],
        index: tuple[Floats, Floats],
    ) -> Floats:
        if queries.shape[1] // layer.indexer.group > layer.indexer.chosen:
            self._lacks("indexers that leave some of its tokens out")
        return self.attend(layer, queries, new)

    def convolve(self, layer: Convolution, x: Floats) -> Floats:
        padded, result = np.pad(x, [(0, 0), (layer.taps - 1, 0), (0, 0)]), np.zeros_like(x)
        for first, tap in enumerate(self._tensors.taps(layer)):
            result += padded[:, first : first + x.shape[1]] * tap
        return result + self._tensors.vector(layer.bias) if layer.bias else result

    def delta_rule(
        self, layer: DeltaNet, joined: Floats, times: Floats, strengths: Floats
    ) -> Floats:
        (texts, tokens, _), width = joined.shape, layer.key_heads * layer.key_size
        both = joined[..., : 2 * width].reshape(texts, tokens, -1, 1, layer.key_size)
        both = both / np.sqrt(np.square(both).sum(-1, keepdims=True) + layer.epsilon)
        queries, keys = np.split(both.repeat(layer.heads // layer.key_heads, 2), 2, 2)
        values = joined[..., 2 * width :].reshape(texts, tokens, layer.heads, 1, -1)
        mixed = self._recur(layer, queries, keys, values, times, _sigmoid(strengths))
        return self.scale(mixed, layer.key_size**-0.5)

    def scan(self, layer: Mamba, joined: Floats, times: Floats) -> Floats:
        values, both = np.split(joined, [layer.gate.outputs], -1)
        both = both.reshape(*joined.shape[:2], -1, 1, layer.key_size)
        keys, queries = np.split(both.repeat(layer.heads // layer.key_heads, 2), 2, 2)
        return self._recur(layer, queries, keys, values.reshape(*times.shape, 1, -1), times)

    def _recur(
        self,
        layer: DeltaNet | Mamba,
        queries: Floats,
        keys: Floats,
        values: Floats,
        times: Floats,
        strengths: Floats | None = None,
    ) -> Floats:
        """The first three are [text, token, head, 1, element]. With strengths, it corrects."""
        steps = np.logaddexp(0, times + self._tensors.vector(layer.time_biases))
        fadings = np.exp(-self._tensors.vector(layer.rates) * steps)[..., None, None]
        weights = (steps if strengths is None else strengths)[..., None, None]
        state = np.zeros((len(times), layer.heads, layer.key_size, layer.value_size), np.float32)
        mixed = np.empty_like(values)
        for n in range(times.shape[1]):
            state *= fadings[:, n]
            change = values[:, n] if strengths is None else values[:, n] - keys[:, n] @ state
            state += keys[:, n].swapaxes(-1, -2) * change * weights[:, n]
            mixed[:, n] = queries[:, n] @ state
        return mixed.reshape(*times.shape[:2], -1)

    def experts(self, layer: Experts, asked: Floats, given: Floats) -> Floats:
        scores = self.linear(layer.router, asked) * layer.router_scale
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        shares = _sigmoid(scores) if layer.has_sigmoid else shares / shares.sum(-1, keepdims=True)
        ranks = shares + self._tensors.vector(layer.preferences) if layer.preferences else shares
        is_chosen = ranks >= np.sort(ranks)[..., -layer.chosen, None]
        totals = (shares * is_chosen).sum(-1, keepdims=True) if layer.normalizes else 1
        shares *= (self._tensors.vector(layer.scales) if layer.scales else 1) / totals
        result = np.zeros_like(given)
        for expert in np.flatnonzero(is_chosen.any((0, 1))):
            self._expert, own = int(expert), is_chosen[..., expert]
            result[own] += shares[own, expert, None] * layer.each.forward(self, given[own])
        return result

    def add(self, x: Floats, y: Floats, factor: float = 1.0) -> Floats:
        return x + self.scale(y, factor)

    def multiply(self, x: Floats, y: Floats) -> Floats:
        return x * y

    def agree(self, x: Floats, y: Floats, heads: int) -> Floats:
        products = (x * y).reshape(*x.shape[:-1], heads, -1)
        scores = self.scale(products.sum(-1), products.shape[-1] ** -0.5)
        return np.asarray(np.copysign(np.sqrt(np.abs(scores)), scores))

    def scale(self, x: Floats, factor: float) -> Floats:
        return x if factor == 1 else x * np.float32(factor)

    def weigh(self, x: Floats, factors: Vector) -> Floats:
        return x * self._tensors.vector(factors).repeat(x.shape[-1] // factors.shape[0])

    def cap(self, x: Floats, limit: float) -> Floats:
        return self.scale(np.tanh(self.scale(x, 1 / limit)), limit)

    def slice(self, x: Floats, start: int, width: int, heads: int = 1) -> Floats:
        parts = [head[..., start : start + width] for head in np.split(x, heads, -1)]
        return np.concatenate(parts, -1)

    def join(self, first: Floats, second: Floats, heads: int = 1) -> Floats:
        pairs = zip(np.split(first, heads, -1), np.split(second, heads, -1), strict=True)
        return np.concatenate([part for pair in pairs for part in pair], -1)


class _WatchingOps(NumpyOps):
    """An expert meets too few of the tokens for its inputs to tell anything."""

    def __init__(
        self, description: Description, tensors: Mapping[str, Tensor], tokens: NDArray[np.int64]
    ) -> None:
        super().__init__(description, tensors, tokens)
        self.seen: dict[str, Inputs] = {}
        self._last: tuple[Floats, Inputs | None] | None = None

    def linear(self, matrix: Linear, x: Floats) -> Floats:
        if not (matrix.stack or matrix.keeps_floats):
            if not self._last or self._last[0] is not x:
                self._last = x, Inputs.of(x)
            if inputs := self._last[1]:
                self.seen[matrix.tied_to or matrix.name] = inputs
        # Nothing reads the logits.
        return x if matrix == self._description.output else super().linear(matrix, x)


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))
