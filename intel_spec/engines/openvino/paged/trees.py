"""Trees on OpenVINO's own paged attention, which masks them but cannot move a kept branch.

The branch is read again with the next pass, where a few tokens more cost next to nothing.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from intel_spec.decoding.runner import Feed, HostLogits, Logits, Slot, ancestors
from intel_spec.engines.openvino.paged.graph import TREE_MASK
from intel_spec.engines.openvino.paged.runner import GraphRunner


class MaskingRunner(GraphRunner):
    """A compiled graph that takes a mask for each tree."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._misplaced: dict[Slot, int] = {}  # from where a slot's cache is another branch's

    def fork(self, slot: Slot, length: int) -> Slot:
        child = super().fork(slot, length)
        if slot in self._misplaced:
            self._misplaced[child] = self._misplaced[slot]
        return child

    def release(self, slot: Slot) -> None:
        self._misplaced.pop(slot, None)
        super().release(slot)

    def keep_path(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        super().keep_path(slot, start, places)
        if moved := [new for new, old in enumerate(places, start) if new != old]:
            self._misplaced[slot] = moved[0]

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        logits = super().forward([self._prepared(feed) for feed in feeds])
        for feed in feeds:
            self._misplaced.pop(feed.slot, None)
        return logits

    def _prepared(self, feed: Feed) -> Feed:
        start = self._go_back(feed.slot, feed.start)
        again = self.cache.texts[feed.slot].tokens[start : feed.start]
        if feed.parents and len(again) + len(feed.tokens) > self._pass_tokens:
            return feed  # which must stay whole, so those get a pass of their own
        parents = feed.parents and [
            *range(-1, len(again) - 1),
            *(parent + len(again) for parent in feed.parents),
        ]
        return replace(feed, start=start, tokens=[*again, *feed.tokens], parents=parents)

    def _go_back(self, slot: Slot, length: int) -> int:
        return min(length, self._misplaced.get(slot, length))

    def _read(self, feeds: Sequence[Feed]) -> list[Logits]:
        """A GPU's kernel for new sequences ignores the mask, so a tree's trunk goes ahead."""
        ahead, crowns = {}, []
        for feed in feeds:
            if feed.parents and not feed.start:
                trunk = max(1, len(feed.tokens) - feed.num_logits)
                [ahead[feed.slot]] = super()._read([feed.piece(0, trunk)])
                parents = [parent - trunk for parent in feed.parents[trunk:]]
                feed = replace(feed.piece(trunk, len(feed.tokens)), parents=parents)
            crowns.append(feed)
        return [
            _joined(ahead[feed.slot], logits) if feed.slot in ahead else logits
            for feed, logits in zip(crowns, super()._read(crowns), strict=True)
        ]

    def _describe(self, pieces: Sequence[Feed]) -> dict[str, Any]:
        masks = [ancestors(piece.parents or ()).ravel().view(np.uint8) for piece in pieces]
        return super()._describe(pieces) | {
            TREE_MASK: np.concatenate(masks),
            f"{TREE_MASK}_begins": [0, *itertools.accumulate(map(len, masks))],
        }


def _joined(*parts: Logits) -> Logits:
    return HostLogits(np.concatenate([cast(HostLogits, each).values for each in parts]))
