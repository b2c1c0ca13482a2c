"""Runs each pass as one call of the executor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from intel_spec.backends.engine import check_exit
from intel_spec.backends.native.cache import NativeCache
from intel_spec.backends.native.logits import NativeLogits
from intel_spec.backends.native.program import NativeModel, build_program
from intel_spec.backends.paged.runner import PagedRunner
from intel_spec.decoding.runner import Feed, Floats, Limits, Logits
from intel_spec.errors import UsageError


class NativeRunner(PagedRunner):
    def __init__(
        self, model: NativeModel, limits: Limits, cache: NativeCache, taps: Sequence[int] = ()
    ) -> None:
        super().__init__(limits, cache)
        self.cache, self._model = cache, model
        self._program, self._results = build_program(model, taps)
        self._states: dict[int, list[Floats]] = {}  # by slot, during one call

    def early_exit(self, layers: int) -> "NativeRunner":
        """Runs the first layers with the head, on the same weights, cache and slots."""
        whole = self._model.description
        check_exit(layers, len(whole.blocks))
        short = replace(self._model, description=replace(whole, blocks=whole.blocks[:layers]))
        return NativeRunner(short, self.limits, self.cache)

    def tapping(self, layers: Sequence[int]) -> "NativeRunner":
        """Returns a runner on the same cache whose `forward_tapped` gives these layers' outputs."""
        depth = len(self._model.description.blocks)
        if not layers or len(set(layers)) < len(layers) or not set(layers) <= set(range(depth)):
            raise UsageError(f"Cannot tap {list(layers)}. Name distinct layers below {depth}.")
        return NativeRunner(self._model, self.limits, self.cache, layers)

    def forward_tapped(self, feeds: Sequence[Feed]) -> tuple[list[Logits], list[Floats]]:
        """Also returns each feed's hidden states, as [tapped layer, token, width]."""
        self._states = {feed.slot: [] for feed in feeds}
        try:
            logits = self.forward(feeds)
            return logits, [np.concatenate(parts, axis=1) for parts in self._states.values()]
        finally:
            self._states = {}

    def _as_logits(self, values: Floats) -> Logits:
        return NativeLogits(values, self._program)

    def _run(self, pieces: Sequence[Feed]) -> Floats:
        layout, threads = self._lay_out(pieces), self._model.threads
        logits, *states = self._program.run(layout, self.cache.layers, self._results, threads)
        if self._states:
            by_piece = np.split(np.stack(states), layout["token_begins"][1:-1], axis=1)
            for piece, part in zip(pieces, by_piece, strict=True):
                self._states[piece.slot].append(part)
        return logits
