"""The executor's cache, which has three kinds of layers: full, windowed and recurrent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from intel_spec.decoding.runner import MOST_BLOCK_TOKENS, Feed, Slot
from intel_spec.engines.base.paged.cache import Cache
from intel_spec.engines.executor.pool import Pool
from intel_spec.engines.executor.program.layout import Layout
from intel_spec.engines.executor.sequence_state import Policy, SequenceState
from intel_spec.engines.executor.snapshots import MOST_SNAPSHOTS
from intel_spec.kernels.executor import LayerCache, c_array
from intel_spec.models.layers.description import Description

_SNAPSHOT_BYTES = 512 * 10**6  # of one sequence, unless cache_size allows less
_FLOAT_BYTES = 4


class ExecutorCache(Cache):
    """A pool of pages for each size of window, and each sequence's recurrent state."""

    def __init__(self, description: Description, cache_format: str | None = None) -> None:
        self._layout = layout = Layout(description)
        self._layers: Any = None
        self._copies = MOST_BLOCK_TOKENS if description.diffusion else 0
        kind = np.int8 if cache_format == "int8" else np.float16
        self.pools = [
            Pool([each for each in layout.shapes if each.table == table], kind, self._unlocate)
            for table in range(len(layout.windows))
        ]
        super().__init__(self.pools[0].pages)
        self.forgets = len(self.pools) > 1 or description.is_recurrent
        self.policy = Policy(layout, [pool.pages for pool in self.pools[1:]], MOST_SNAPSHOTS)
        self.sequences: dict[Slot, SequenceState] = {}  # if it forgets
        self._limit_snapshots(_SNAPSHOT_BYTES)

    @property
    def token_bytes(self) -> int:
        """Windows count as if they never forgot, which their snapshots can come near."""
        return max(1, sum(pool.token_bytes for pool in self.pools))

    @property
    def slot_tokens(self) -> int:
        """A slot has its state, its snapshots, and replay inputs that take about one more."""
        states = (2 + self.policy.most_snapshots) * self._layout.state_floats * _FLOAT_BYTES
        return -(-states // self.token_bytes) + self._copies

    @property
    def layers(self) -> Any:
        if self._layers is None:
            by_table = [iter(pool.layers()) for pool in self.pools]
            layers = [next(by_table[shape.table]) for shape in self._layout.shapes]
            self._layers = c_array(LayerCache, layers)
        return self._layers

    def limit(self, tokens: int) -> None:
        self._limit_snapshots(tokens * self.token_bytes // 4)
        for pool in self.pools:
            pool.pages.most_tokens = tokens

    def open(self) -> Slot:
        slot = super().open()
        if self.forgets:
            self.sequences[slot] = SequenceState(self.policy)
        return slot

    def fork(self, slot: Slot, length: int) -> Slot:
        child = super().fork(slot, length)
        if self.forgets:
            self.sequences[child] = self.sequences[slot].fork(length)
        return child

    def release(self, slot: Slot) -> None:
        super().release(slot)
        if self.forgets:
            self.sequences.pop(slot).release()

    def move(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        self.pools[0].move(slot, start, places)
        if memory := self.sequences.get(slot):
            memory.move(start, places)
            for pool, own in zip(self.pools[1:], memory.windows, strict=True):
                pool.move(own, start, places)

    def window_pages(self, pieces: Sequence[Feed]) -> list[int]:
        """Lists the windows' tables, each laid out as that of the full layers is."""
        pages: list[int] = []
        for number, table in enumerate(self.policy.tables):
            for piece in pieces:
                pages += table[self.sequences[piece.slot].windows[number]]
        return pages

    def _limit_snapshots(self, most_bytes: int) -> None:
        sizes = zip(self._layout.windows, self.pools, strict=True)
        windows = sum(size * pool.token_bytes for size, pool in sizes)
        each = max(1, windows + self._layout.state_floats * _FLOAT_BYTES)
        self.policy.most_snapshots = min(self.policy.most_snapshots, most_bytes // each)

    def _unlocate(self) -> None:
        self._layers = None
