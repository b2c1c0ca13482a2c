"""Runs a PIPO model as two programs on one blob: its backbone, and its writer of second tokens."""

from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace

from intel_spec.decoding.pairs import PairsWith, SecondWriter, unpack
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import Feed, Limits
from intel_spec.engines.executor.cache import ExecutorCache
from intel_spec.engines.executor.program.ops import ExecutorModel
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.description import Description, Tap
from intel_spec.models.layers.ops import Ops, V


@dataclass(frozen=True, kw_only=True)
class _SecondLayer(Description):
    """The MTP layer, as a model whose tokens bring the backbone's states along."""

    backbone: Description

    def forward(
        self, ops: Ops[V], taps: Sequence[Tap] = (), skipped: Container[int] = ()
    ) -> list[V]:
        assert self.backbone.pairing
        states, firsts = ops.insert(ops.embed(self.embedding)), ops.embed(self.embedding)
        own, confidence = self.backbone.pairing.second(ops, states, firsts)
        return [self.logits(ops, ops.pick(own)), confidence]

    def tapped_width(self, taps: Iterable[Tap]) -> int:
        return self.width + 1  # each token keeps the state that it brought, and its confidence

    def rope_holder(self, layer: Attention) -> int:
        return max(self.backbone.attentions)


class PairRunner(ExecutorRunner):
    """Each of the tokens that it is fed is a packed pair."""

    def __init__(self, model: ExecutorModel, limits: Limits, cache_format: str | None) -> None:
        whole, pairing = model.description, model.description.pairing
        assert pairing
        taps = [Tap(len(whole.blocks) - 1, "normed")]
        super().__init__(model, limits, ExecutorCache(whole, cache_format), taps)
        edges = whole.embedding, (pairing.block,), pairing.final_norm, whole.output
        layer = replace(model, description=_SecondLayer(*edges, backbone=whole))
        self._second = runner = ExecutorRunner(
            layer, limits, ExecutorCache(layer.description, cache_format)
        )
        self.writer = SecondWriter(self, runner, PrefixCache(runner), pairing.pad)
        token_bytes = self.limits.token_bytes + runner.limits.token_bytes
        self.limits = replace(self.limits, token_bytes=token_bytes)

    def limit_cache(self, tokens: int) -> None:
        super().limit_cache(tokens)
        self._second.limit_cache(tokens)

    def remember_after(self, tokens: Collection[int]) -> None:
        self.cache.policy.turn_ends = PairsWith(tokens, tokens)

    def _lay_out(self, pieces: Sequence[Feed]) -> dict[str, list[int]]:
        layout = super()._lay_out(pieces)
        return layout | {"token_ids": [unpack(pair)[0] for pair in layout["token_ids"]]}

    def _ngram_rows(self, pieces: Sequence[Feed]) -> list[int]:
        return [unpack(pair)[1] for piece in pieces for pair in piece.tokens]
