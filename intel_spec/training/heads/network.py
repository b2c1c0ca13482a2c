"""Computes a one-layer head in torch from its description, over several steps at once."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from intel_spec.engines.torch.heads.ops import TorchOps, Weights, by_head
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.attention import Attention


class Network:
    """A head of one layer that is being trained."""

    def __init__(
        self, head: DraftHead, weights: Mapping[str, Tensor], embeddings: Tensor, output: Tensor
    ) -> None:
        """`weights` have the checkpoint's names. The other two are the target's matrices."""
        self._weights, self._embeddings = Weights(head, weights, output), embeddings

    def unroll(self, states: Tensor, tokens: Tensor, starts: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yields each step's logits, as if every guess before had been right.

        `states` has a row for each token but the last. `starts` says for each step at which of
        those rows its rounds began. Each is the beginning of the one before.
        """
        head, steps = self._weights.head, list[tuple[Tensor, Tensor]]()
        for step, begun in enumerate(starts):
            rows = begun if step else torch.arange(len(states), device=states.device)
            embeddings = self._embeddings[tokens[rows + step + 1]]
            ops = _RoundOps(self._weights, embeddings, rows, steps, None if step else begun)
            logits, states = head.step(ops, states[: len(rows)]) if step else head.read(ops, states)
            yield logits


class _RoundOps(TorchOps):
    """Each row sees the text up to where its round began, and that round's own steps."""

    def __init__(
        self,
        weights: Weights,
        embeddings: Tensor,
        rows: Tensor,
        steps: list[tuple[Tensor, Tensor]],
        picked: Tensor | None,
    ) -> None:
        """`steps` gains this step's keys and values. Those of the first are the text's."""
        super().__init__(weights, embeddings, rows + len(steps))
        self._rows, self._steps, self._picked = rows, steps, picked

    def remember(self, layer: Attention, keys: Tensor, values: Tensor) -> None:
        group = layer.heads // layer.kv_heads
        keys, values = (by_head(layer, each).repeat_interleave(group, 0) for each in (keys, values))
        self._steps.append((keys, values))

    def pick(self, x: Tensor) -> Tensor:
        return x if self._picked is None else x[self._picked]

    def _attend(self, layer: Attention, queries: Tensor) -> Tensor:
        (text_keys, text_values), *own = self._steps
        queries, count, length = queries * layer.scale, len(self._rows), text_keys.shape[1]
        is_ahead = torch.arange(length, device=queries.device) > self._rows[:, None]
        scores = (queries @ text_keys.mT).masked_fill(is_ahead, -torch.inf)
        later = [(queries * keys[:, :count]).sum(-1, keepdim=True) for keys, _ in own]
        shares = torch.cat([scores, *later], -1).softmax(-1)
        mixed = shares[..., :length] @ text_values
        for column, (_, values) in enumerate(own, length):
            mixed = mixed + shares[..., column, None] * values[:, :count]
        return mixed
