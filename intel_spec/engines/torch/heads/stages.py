"""A head's stages over a preallocated cache, each a function of tensors in static shapes."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional

from intel_spec.engines.torch.cache import Window
from intel_spec.engines.torch.heads.ops import TorchOps, Weights, by_head
from intel_spec.engines.torch.shapes import ShapePlan
from intel_spec.models.layers.attention import Attention

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def plain_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    return functional.scaled_dot_product_attention(
        queries, keys, values, mask, scale=scale, enable_gqa=True
    )


class Stages:
    """A head's weights and buffers, with the functions that a device compiles."""

    def __init__(self, weights: Weights, plan: ShapePlan, attend: Attend) -> None:
        self.weights, self.attend, self._stride = weights, attend, plan.stride
        head, rows = weights.head, plan.batches[-1] * plan.stride
        held = {
            number: [weights.output.new_zeros(rows, layer.kv_heads, layer.head_size) for _ in "kv"]
            for number, layer in head.attentions.items()
            if layer.source is None
        }
        # By name, which a compiler can follow.
        self.places = {
            layer.query.name: (number, held[head.holder_of(layer)])
            for number, layer in head.attentions.items()
        }

    def remember(
        self, states: Tensor, positions: Tensor, slots: Tensor, writes: Tensor
    ) -> list[Tensor]:
        """Only writes the keys and values that the target's states give, or hold."""
        ops = _CachedOps(self, states, positions, Window(slots, writes, self._stride, 0))
        return self.weights.head.read(ops, states)

    def advance(
        self,
        embeddings: Tensor,
        states: Tensor | None,
        reads: bool,
        positions: Tensor,
        slots: Tensor,
        writes: Tensor,
        masks: Sequence[Tensor],
        scored: Tensor,
    ) -> list[Tensor]:
        """Runs every block. Gives the logits of the `scored` rows, and their states to carry on."""
        head, window = self.weights.head, Window(slots, writes, self._stride, masks[0].shape[-1])
        ops = _CachedOps(self, embeddings, positions, window, masks, scored)
        results = head.read(ops, states) if reads and states is not None else head.step(ops, states)
        return [each.float() for each in results]

    def follow(self, token: Tensor, normed: Tensor) -> list[Tensor]:
        """Gives the bias that the token adds to a block's next row, and any confidence."""
        follower = self.weights.head.follower
        assert follower is not None
        before = self.weights.tensors[f"{follower.embedding.name}.weight"].index_select(0, token)
        bias, *chance = follower.forward(TorchOps(self.weights, before, token), normed)
        return [bias.float(), (chance[0] if chance else bias[:0]).float()]


class _CachedOps(TorchOps):
    def __init__(
        self,
        stages: Stages,
        embeddings: Tensor,
        positions: Tensor,
        window: Window,
        masks: Sequence[Tensor] = (),
        scored: Tensor | None = None,
    ) -> None:
        super().__init__(stages.weights, embeddings, positions)
        self._stages, self._window, self._masks, self._scored = stages, window, masks, scored

    def remember(self, layer: Attention, keys: Tensor, values: Tensor) -> None:
        _, buffers = self._stages.places[layer.query.name]
        self._window.write(buffers[0], by_head(layer, keys)[None])
        self._window.write(buffers[1], by_head(layer, values)[None])

    def pick(self, x: Tensor) -> Tensor:
        return x if self._scored is None else x.index_select(0, self._scored)

    def _attend(self, layer: Attention, queries: Tensor) -> Tensor:
        number, buffers = self._stages.places[layer.query.name]
        keys, values = self._window.read(buffers[0]), self._window.read(buffers[1])
        return self._stages.attend(queries[None], keys, values, self._masks[number], layer.scale)[0]
