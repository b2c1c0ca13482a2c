"""Computes a one-layer head in torch from its description, over several steps at once."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from intel_spec.backends.torch.heads.parts import Parts
from intel_spec.models.heads.description import Head


class Network(Parts):
    def __init__(
        self, head: Head, weights: Mapping[str, Tensor], embeddings: Tensor, output: Tensor
    ) -> None:
        """`weights` have the checkpoint's names. The other two are the target's matrices."""
        super().__init__(head, weights)
        self._embeddings, self._output = embeddings, output

    def unroll(self, states: Tensor, tokens: Tensor, starts: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yields each step's logits, as if every guess before had been right.

        `states` has a row for each token but the last. `starts` says for each step at which of
        those rows its rounds began. Each is the beginning of the one before.
        """
        head, rows = self._head, torch.arange(len(states), device=states.device)
        hidden, source = self._join(self._digest(states), self._embeddings[tokens[1:]])
        text_keys, text_values = self._for_each_head(source, rows)
        hidden, source = hidden[starts[0]], source[starts[0]]
        own: list[tuple[Tensor, Tensor]] = []  # the keys and values of each round's own steps
        for step, begun in enumerate(starts):
            if step:
                embeddings = self._embeddings[tokens[begun + step + 1]]
                hidden, source = self._join(hidden[: len(begun)], embeddings)
                own = [(keys[:, : len(begun)], values[:, : len(begun)]) for keys, values in own]
                own.append(self._for_each_head(source, begun + step))
            queries = self._queries(0, source, begun + step) * self._mixers[0].scale
            scores = (queries @ text_keys.mT).masked_fill(rows > begun[:, None], -torch.inf)
            later = [(queries * keys).sum(-1, keepdim=True) for keys, _ in own]
            shares = torch.cat([scores, *later], -1).softmax(-1)
            mixed = shares[..., : len(rows)] @ text_values
            for column, (_, values) in enumerate(own, len(rows)):
                mixed = mixed + shares[..., column, None] * values
            hidden = self._finish(0, hidden, source, mixed)
            normed = self._norm(head.final_norm, hidden)
            yield functional.linear(normed, self._output).float()
            hidden = normed if head.feeds_normed else hidden

    def _for_each_head(self, source: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._keys_and_values(0, source, positions)
        group = self._mixers[0].heads // self._mixers[0].kv_heads
        return keys.repeat_interleave(group, 0), values.repeat_interleave(group, 0)
