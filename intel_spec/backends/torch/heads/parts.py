"""The arithmetic of a head's parts, which running it and training it share."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from intel_spec.models.description import Attention, Block, FeedForward, Linear, Norm
from intel_spec.models.heads.description import Head


class Parts:
    """Every state is [token, element], and every head's is [head, token, element]."""

    def __init__(self, head: Head, weights: Mapping[str, Tensor]) -> None:
        """`weights` have the checkpoint's names."""
        self._head, self._weights = head, weights
        some = next(iter(weights.values()))
        self.dtype, self.device = some.dtype, some.device
        self._frequencies = {
            number: torch.tensor(mixer.rope.frequencies, device=self.device)
            for number, mixer in head.attentions.items()
            if mixer.rope
        }
        self._mixers = head.attentions

    def _digest(self, states: Tensor) -> Tensor:
        if not (digest := self._head.digest):
            return states
        if digest.before:
            parts = states.chunk(len(digest.before), -1)
            states = torch.cat(
                [self._norm(*each) for each in zip(digest.before, parts, strict=True)], -1
            )
        return self._norm(digest.after, self._linear(digest.projection, states))

    def _join(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the hidden state, and the first attention's input."""
        joint = self._head.joint
        assert joint is not None
        normed = self._norm(joint.state_norm, states)
        pair = torch.cat([self._norm(joint.embedding_norm, embeddings), normed], -1)
        if not joint.projection:
            return normed if joint.keeps_normed else states, pair
        hidden = self._linear(joint.projection, pair)
        return hidden, self._norm(self._head.blocks[0].before_mixer, hidden)

    def _queries(self, number: int, source: Tensor, positions: Tensor) -> Tensor:
        mixer = self._mixers[number]
        queries = self._heads(mixer, mixer.query, mixer.query_norm, source)
        return self._rotate(number, queries, positions)

    def _keys_and_values(
        self, number: int, source: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        mixer = self._mixers[number]
        keys = self._rotate(
            number, self._heads(mixer, mixer.key, mixer.key_norm, source), positions
        )
        return keys, self._heads(mixer, mixer.value, mixer.value_norm, source)

    def _finish(self, number: int, hidden: Tensor, source: Tensor, mixed: Tensor) -> Tensor:
        """Goes from the attention's result to the end of its block."""
        block, mixer = self._head.blocks[number], self._mixers[number]
        mixed = mixed.transpose(0, 1).flatten(1)
        if mixer.gate:
            mixed = mixed * self._linear(mixer.gate, source).sigmoid()
        hidden = self._add(hidden, block.after_mixer, self._linear(mixer.output, mixed))
        hidden = self._add(hidden, block.after_feed_forward, self._feed_forward(block, hidden))
        return hidden * self._weights[block.scale.name] if block.scale else hidden

    def _add(self, hidden: Tensor, norm: Norm | None, change: Tensor) -> Tensor:
        return hidden + self._head.residual_scale * self._norm(norm, change)

    def _heads(self, mixer: Attention, linear: Linear, norm: Norm | None, source: Tensor) -> Tensor:
        split = torch.unflatten(self._linear(linear, source), -1, (-1, mixer.head_size))
        return self._norm(norm, split).transpose(0, 1)

    def _feed_forward(self, block: Block, hidden: Tensor) -> Tensor:
        layer, source = block.feed_forward, self._norm(block.before_feed_forward, hidden)
        assert isinstance(layer, FeedForward)
        assert layer.gate is not None
        gates = self._linear(layer.gate, source)
        is_silu = layer.activation == "silu"
        gates = functional.silu(gates) if is_silu else functional.gelu(gates, approximate="tanh")
        return self._linear(layer.down, gates * self._linear(layer.up, source))

    def _linear(self, linear: Linear, source: Tensor) -> Tensor:
        weights = self._weights[f"{linear.name}.weight"]
        bias = self._weights[f"{linear.name}.bias"] if linear.has_bias else None
        if linear.part:
            rows = list(linear.part)
            weights, bias = weights[rows], bias if bias is None else bias[rows]
        return functional.linear(source, weights, bias)

    def _norm(self, norm: Norm | None, source: Tensor) -> Tensor:
        if not norm:
            return source
        weights = (
            self._weights[f"{norm.name}.weight"].float() + norm.offset if norm.has_weights else None
        )
        return functional.rms_norm(source.float(), (norm.size,), weights, norm.epsilon).to(
            self.dtype
        )

    def _rotate(self, number: int, heads: Tensor, positions: Tensor) -> Tensor:
        if not (rope := self._mixers[number].rope):
            return heads
        angles, pairs = (
            positions[:, None] * self._frequencies[number],
            len(self._frequencies[number]),
        )
        cosines, sines = rope.factor * angles.cos(), rope.factor * angles.sin()
        first, second, rest = heads.tensor_split([pairs, 2 * pairs], -1)
        turned = [first * cosines - second * sines, second * cosines + first * sines, rest]
        return torch.cat(turned, -1).to(self.dtype)


def is_computable(head: Head) -> bool:
    """Says whether it is made of the parts above alone."""
    layers = [block.feed_forward for block in head.blocks]
    return all(
        isinstance(each, FeedForward) and each.gate and each.activation in ("silu", "gelu")
        for each in layers
    ) and not (
        any(norm.is_centred for norm in head.parts(Norm))
        or any(mixer.cap or mixer.sinks for mixer in head.attentions.values())
    )
