"""The operations of a head in torch, which running it and training it share."""

from collections.abc import Mapping
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.feed_forward import Activation, Limited
from intel_spec.models.layers.ops import LackingError, Ops
from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers.safetensors import tensor_shapes


class Weights:
    """A head's tensors under their checkpoint's names, with its frequencies beside them."""

    def __init__(self, head: DraftHead, tensors: Mapping[str, Tensor], output: Tensor) -> None:
        self.head, self.tensors, self.output = head, tensors, output
        self.dtype, self.device = output.dtype, output.device
        self.frequencies = {
            layer.query.name: torch.tensor(layer.rope.frequencies, device=self.device)
            for layer in head.attentions.values()
            if layer.rope
        }


class TorchOps(Ops[Tensor]):
    """One pass over some tokens. A subclass says what they attend to."""

    def __init__(self, weights: Weights, embeddings: Tensor, positions: Tensor) -> None:
        self._weights, self._tensors = weights, weights.tensors
        self._embeddings, self._positions = embeddings, positions

    def embed(self, table: Linear) -> Tensor:
        return self._embeddings

    def linear(self, matrix: Linear, x: Tensor) -> Tensor:
        if matrix is self._weights.head.output:
            return functional.linear(x, self._weights.output).float()
        weights = self._tensors[f"{matrix.name}.weight"]
        bias = self._tensors[f"{matrix.name}.bias"] if matrix.has_bias else None
        if matrix.part:
            rows = list(matrix.part)
            weights, bias = weights[rows], bias if bias is None else bias[rows]
        return functional.linear(x, weights, bias)

    def norm(self, norm: Norm, x: Tensor) -> Tensor:
        if norm.is_centred:
            self._lacks("centred norms")
        name = f"{norm.name}.weight"
        weights = self._tensors[name].float() + norm.offset if norm.has_weights else None
        runs = torch.unflatten(x.float(), -1, (-1, norm.size))
        return functional.rms_norm(runs, (norm.size,), weights, norm.epsilon).flatten(1).to(x.dtype)

    def activate(self, kind: Activation, gates: Tensor, ups: Tensor | None) -> Tensor:
        match kind:
            case "silu":
                gates = functional.silu(gates)
            case "gelu":
                gates = functional.gelu(gates, approximate="tanh")
            case "squared relu":
                gates = gates * gates.relu()
            case Limited():
                self._lacks("limited activations")
            case _:
                assert_never(kind)
        return gates if ups is None else gates * ups

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def rotate(self, layer: Attention, heads: Tensor) -> Tensor:
        assert layer.rope is not None
        angles = self._positions[:, None, None] * self._weights.frequencies[layer.query.name]
        cosines, sines = layer.rope.factor * angles.cos(), layer.rope.factor * angles.sin()
        split, pairs = torch.unflatten(heads, -1, (-1, layer.head_size)), angles.shape[-1]
        first, second, rest = split.tensor_split([pairs, 2 * pairs], -1)
        turned = [first * cosines - second * sines, second * cosines + first * sines, rest]
        return torch.cat(turned, -1).flatten(1).to(heads.dtype)

    def attend(
        self, layer: Attention, queries: Tensor, new: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        if layer.cap or layer.sinks:
            self._lacks("attention with a cap or with sinks")
        if new is not None:
            self.remember(layer, *new)
        return self._attend(layer, by_head(layer, queries)).transpose(0, 1).flatten(1)

    def add(self, x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        return x + factor * y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def weigh(self, x: Tensor, factors: Vector) -> Tensor:
        return x * self._tensors[factors.name].repeat_interleave(x.shape[-1] // factors.shape[0])

    def cap(self, x: Tensor, limit: float) -> Tensor:
        return limit * torch.tanh(x / limit)

    def slice(self, x: Tensor, start: int, width: int, heads: int = 1) -> Tensor:
        return torch.unflatten(x, -1, (heads, -1))[..., start : start + width].flatten(1)

    def join(self, first: Tensor, second: Tensor, heads: int = 1) -> Tensor:
        parts = [torch.unflatten(each, -1, (heads, -1)) for each in (first, second)]
        return torch.cat(parts, -1).flatten(1)

    def _attend(self, layer: Attention, queries: Tensor) -> Tensor:
        """Takes and gives [head, token, element]."""
        self._lacks("attention")


class _Rehearsal(TorchOps):
    """Goes through the shapes of a pass, and keeps nothing."""

    def remember(self, layer: Attention, keys: Tensor, values: Tensor) -> None:
        pass

    def _attend(self, layer: Attention, queries: Tensor) -> Tensor:
        return queries


def by_head(layer: Attention, x: Tensor) -> Tensor:
    """Gives [head, token, element]."""
    return torch.unflatten(x, -1, (-1, layer.head_size)).transpose(0, 1)


def lacked_by_torch(head: DraftHead) -> str | None:
    """Names what the head needs and these operations lack. It runs a step on no data."""

    def blank(*shape: int) -> Tensor:
        return torch.empty(shape, device="meta")

    tensors = {name: blank(*shape) for name, shape in tensor_shapes(head).items()}
    weights = Weights(head, tensors, blank(1, head.width))
    ops = _Rehearsal(weights, blank(1, head.embedding.inputs), blank(1))
    try:
        head.read(ops, blank(1, head.state_width))
        head.step(ops, blank(1, head.carried_width) if head.joint else None)
    except LackingError as lack:
        return str(lack)
    return None
