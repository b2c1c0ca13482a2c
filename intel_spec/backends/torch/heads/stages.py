"""A head's stages over a preallocated cache, each a function of tensors in static shapes."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from intel_spec.backends.torch.cache import Window
from intel_spec.backends.torch.heads.parts import Parts
from intel_spec.backends.torch.shapes import ShapePlan
from intel_spec.models.heads.description import Head

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def plain_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    return functional.scaled_dot_product_attention(
        queries, keys, values, mask, scale=scale, enable_gqa=True
    )


class Stages(Parts):
    def __init__(
        self,
        head: Head,
        weights: Mapping[str, Tensor],
        output: Tensor,
        plan: ShapePlan,
        attend: Attend,
    ) -> None:
        super().__init__(head, weights)
        self._output, self._stride, self._attend = output, plan.stride, attend
        rows = plan.batches[-1] * plan.stride
        self._buffers = {
            number: [output.new_zeros(rows, mixer.kv_heads, mixer.head_size) for _ in range(2)]
            for number, mixer in head.attentions.items()
            if mixer.source is None
        }

    def remember(
        self, states: Tensor, positions: Tensor, slots: Tensor, writes: Tensor
    ) -> list[Tensor]:
        """Only writes the keys and values that the target's states give, or hold."""
        window, start = Window(slots, writes, self._stride, 0), self._head.carried_width
        context = self._digest(states)
        for number, buffers in self._buffers.items():
            if self._head.manner == "block":
                self._write(window, number, context, positions)
                continue
            for buffer in buffers:
                rows = states[:, start : start + buffer[0].numel()]
                window.write(buffer, rows.reshape(-1, *buffer.shape[1:]).transpose(0, 1)[None])
                start += rows.shape[1]
        return []

    def advance(
        self,
        embeddings: Tensor,
        states: Tensor | None,
        digests: bool,
        positions: Tensor,
        slots: Tensor,
        writes: Tensor,
        masks: Sequence[Tensor],
        scored: Tensor,
    ) -> list[Tensor]:
        """Runs every block. Gives the logits of the `scored` rows, and their states to carry on."""
        head, window = self._head, Window(slots, writes, self._stride, masks[0].shape[-1])
        hidden, joined = embeddings * head.embedding_scale, None
        if states is not None:
            hidden, joined = self._join(self._digest(states) if digests else states, hidden)
        for number, mixer in self._mixers.items():
            is_joined = joined is not None and not number
            source = joined if is_joined else self._norm(head.blocks[number].before_mixer, hidden)
            assert source is not None
            if mixer.sight != "cache":
                self._write(window, number, source, positions)
            keys, values = self._buffers[number if mixer.source is None else mixer.source]
            queries = self._queries(number, source, positions)[None]
            mixed = self._attend(
                queries, window.read(keys), window.read(values), masks[number], mixer.scale
            )
            hidden = self._finish(number, hidden, source, mixed[0])
        hidden = hidden.index_select(0, scored)
        normed = self._norm(head.final_norm, hidden)
        logits = functional.linear(normed, self._output).float() * head.logit_scale
        if head.logit_cap:
            logits = head.logit_cap * torch.tanh(logits / head.logit_cap)
        carried = normed if head.feeds_normed else hidden
        return [logits, (self._linear(head.feedback, normed) if head.feedback else carried).float()]

    def follow(self, token: Tensor, normed: Tensor) -> list[Tensor]:
        """Gives the bias that the token adds to a block's next row, and any confidence."""
        follower = self._head.follower
        assert follower is not None
        before = self._weights[f"{follower.embedding.name}.weight"].index_select(0, token)
        bias = self._linear(follower.bias, before).float()
        if not (confidence := follower.confidence):
            return [bias, bias[:0]]
        features = (
            torch.cat([normed, before], -1) if confidence.inputs > normed.shape[-1] else normed
        )
        return [bias, self._linear(confidence, features).float()]

    def _write(self, window: Window, number: int, source: Tensor, positions: Tensor) -> None:
        keys, values = self._keys_and_values(number, source, positions)
        window.write(self._buffers[number][0], keys[None])
        window.write(self._buffers[number][1], values[None])
