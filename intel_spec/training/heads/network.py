"""Computes a one-layer head in torch from its description, over several steps at once."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from intel_spec.models.description import Attention, FeedForward, Linear, Norm
from intel_spec.models.heads.description import Head


class Network:
    def __init__(
        self, head: Head, weights: Mapping[str, Tensor], embeddings: Tensor, output: Tensor
    ) -> None:
        """`weights` have the checkpoint's names. The other two are the target's matrices."""
        self._head, self._weights, self._embeddings, self._output = (
            head,
            weights,
            embeddings,
            output,
        )

    def unroll(self, states: Tensor, tokens: Tensor, starts: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yields each step's logits, as if every guess before had been right.

        `states` has a row for each token but the last. `starts` says for each step at which of
        those rows its rounds began. Each is the beginning of the one before.
        """
        head, [block] = self._head, self._head.blocks
        mixer, rows = head.attentions[0], torch.arange(len(states), device=states.device)
        hidden, source = self._join(self._digest(states), tokens[1:])
        text_keys, text_values = self._keys_and_values(mixer, source, rows)
        hidden, source = hidden[starts[0]], source[starts[0]]
        own: list[tuple[Tensor, Tensor]] = []  # the keys and values of each round's own steps
        for step, begun in enumerate(starts):
            if step:
                hidden, source = self._join(hidden[: len(begun)], tokens[begun + step + 1])
                own = [(keys[:, : len(begun)], values[:, : len(begun)]) for keys, values in own]
                own.append(self._keys_and_values(mixer, source, begun + step))
            queries = self._heads(mixer, mixer.query, mixer.query_norm, source)
            queries = _rotate(mixer, queries, begun + step) * mixer.scale
            scores = (queries @ text_keys.mT).masked_fill(rows > begun[:, None], -torch.inf)
            later = [(queries * keys).sum(-1, keepdim=True) for keys, _ in own]
            shares = torch.cat([scores, *later], -1).softmax(-1)
            mixed = shares[..., : len(rows)] @ text_values
            for column, (_, values) in enumerate(own, len(rows)):
                mixed = mixed + shares[..., column, None] * values
            mixed = mixed.transpose(0, 1).flatten(1)
            if mixer.gate:
                mixed = mixed * self._linear(mixer.gate, source).sigmoid()
            hidden = hidden + self._linear(mixer.output, mixed)
            assert isinstance(block.feed_forward, FeedForward)
            hidden = hidden + self._feed_forward(
                block.feed_forward, self._norm(block.before_feed_forward, hidden)
            )
            normed = self._norm(head.final_norm, hidden)
            yield functional.linear(normed, self._output).float()
            hidden = normed if head.feeds_normed else hidden

    def _digest(self, states: Tensor) -> Tensor:
        if not (digest := self._head.digest):
            return states
        if digest.before:
            states = torch.cat(
                [*map(self._norm, digest.before, states.chunk(len(digest.before), -1))], -1
            )
        return self._linear(digest.projection, states)

    def _join(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the hidden state, and the attention's input."""
        joint = self._head.joint
        assert joint
        normed = self._norm(joint.state_norm, states)
        pair = torch.cat([self._norm(joint.embedding_norm, self._embeddings[tokens]), normed], -1)
        if not joint.projection:
            return normed if joint.keeps_normed else states, pair
        hidden = self._linear(joint.projection, pair)
        return hidden, self._norm(self._head.blocks[0].before_mixer, hidden)

    def _keys_and_values(
        self, mixer: Attention, source: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        keys = _rotate(mixer, self._heads(mixer, mixer.key, mixer.key_norm, source), positions)
        values, group = self._heads(mixer, mixer.value, None, source), mixer.heads // mixer.kv_heads
        return keys.repeat_interleave(group, 0), values.repeat_interleave(group, 0)

    def _heads(self, mixer: Attention, linear: Linear, norm: Norm | None, source: Tensor) -> Tensor:
        """Gives [head, token, element]."""
        split = torch.unflatten(self._linear(linear, source), -1, (-1, mixer.head_size))
        return self._norm(norm, split).transpose(0, 1)

    def _feed_forward(self, layer: FeedForward, source: Tensor) -> Tensor:
        assert layer.gate
        gates = functional.silu(self._linear(layer.gate, source))
        return self._linear(layer.down, gates * self._linear(layer.up, source))

    def _linear(self, linear: Linear, source: Tensor) -> Tensor:
        weights, bias = (
            self._weights[f"{linear.name}.weight"],
            self._weights.get(f"{linear.name}.bias"),
        )
        if linear.part:
            weights, bias = (
                weights[list(linear.part)],
                bias if bias is None else bias[list(linear.part)],
            )
        return functional.linear(source, weights, bias)

    def _norm(self, norm: Norm | None, source: Tensor) -> Tensor:
        if not norm:
            return source
        weights = self._weights[f"{norm.name}.weight"] + norm.offset
        return functional.rms_norm(source.float(), (norm.size,), weights, norm.epsilon)


def _rotate(mixer: Attention, heads: Tensor, positions: Tensor) -> Tensor:
    if not (rope := mixer.rope):
        return heads
    angles = positions[:, None] * torch.tensor(rope.frequencies, device=heads.device)
    cosines, sines, pairs = (
        rope.factor * angles.cos(),
        rope.factor * angles.sin(),
        len(rope.frequencies),
    )
    first, second, rest = heads.tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], -1)
