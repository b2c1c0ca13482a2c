"""Cuts ragged feeds into planned shapes. The padding never leaves this package."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from intel_spec.decoding.runner import (
    Counters,
    EncoderInput,
    Feed,
    Floats,
    HostLogits,
    Limits,
    Logits,
    Ranking,
    Slot,
)
from intel_spec.engines.base.engine import check_exit
from intel_spec.engines.torch.gaudi import refuse_patched
from intel_spec.engines.torch.passes import MOVE, Passes, Results, Worker
from intel_spec.engines.torch.pieces import Piece
from intel_spec.engines.torch.shapes import Shape


@dataclass
class DeviceLogits:
    """Rows of logits that stay on the device until one is asked for."""

    rows: list[Tensor]
    picks: list[list[float]]  # for each row, its best column and that one's probability

    def best(self, row: int) -> int:
        return int(self.picks[row][0])

    def confidence(self, row: int) -> float:
        return self.picks[row][1]

    def top(self, row: int, count: int) -> Ranking:
        return HostLogits(self.row(row)[None]).top(0, count)

    def row(self, row: int) -> Floats:
        return self.rows[row].cpu().numpy()


class StaticRunner:
    """A transformers model over a preallocated cache, within planned shapes."""

    def __init__(
        self,
        passes: Passes,
        vocabulary: int,
        edges: Sequence[Tensor] = (),
        worker: Worker | None = None,
    ) -> None:
        """A head borrows the `edges`. A `worker` runs the passes in their place."""
        self.plan = plan = passes.step.plan
        self.limits = Limits(
            plan.buckets[-1], vocabulary, plan.widths, plan.batches[-1], plan.chunk, trees=True
        )
        self.counters = Counters()
        self.edges = edges
        self._passes, self._worker = passes, worker or passes
        self._layers: int | None = None
        self._free = list(reversed(range(plan.batches[-1])))
        self._states: dict[Slot, Floats] = {}  # of the taps, on the host

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        refuse_patched(self._passes.step.model)  # a patch may also come after loading
        return self._free.pop()

    def release(self, slot: Slot) -> None:
        self._free.append(slot)

    def early_exit(self, layers: int) -> Self:
        """On the same weights, cache and slots."""
        check_exit(layers, self._passes.step.depth)
        runner = copy.copy(self)
        runner._layers, runner.counters = layers, Counters()
        return runner

    def warm_up(self) -> None:
        slot, passes = self.open(), self._passes
        for shape in self.plan.shapes():
            if passes.compiler.lacks(passes.graph_of(shape, self._layers)):
                self._call([Piece(Feed(slot, 0, [0]), 0, 1)], shape)
        if passes.compiler.lacks(MOVE):
            self.keep_path(slot, 0, [0])
        self.release(slot)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        found = {feed.slot: DeviceLogits([], []) for feed in feeds}
        queues = [self._cut(feed, self._prefill(feed)) for feed in feeds]
        while pieces := [queue.pop(0) for queue in queues if queue]:
            results = self._run(pieces, has_logits=True)
            assert results.logits is not None
            for index, piece in enumerate(pieces):
                found[piece.feed.slot].rows += results.logits[index].unbind()[piece.wanted]
                found[piece.feed.slot].picks += results.picks[index][piece.wanted]
        return list(found.values())

    def keep_path(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        if slot in self._states:
            self._states[slot][start : start + len(places)] = self._states[slot][list(places)]
        first, width = slot * self.plan.stride, self.plan.widths[-1]
        for at in range(0, len(places), width):  # padding copies the last one again
            taken = [min(at + n, len(places) - 1) for n in range(width)]
            sources, destinations = (
                [first + places[n] for n in taken],
                [first + start + n for n in taken],
            )
            with self._passes.compiler.counting(self.counters):
                self._worker.move(sources, destinations)

    def states(self, slot: Slot, start: int, end: int) -> Floats:
        return self._states[slot][start:end].copy()

    def _prefill(self, feed: Feed) -> int:
        """Writes the tokens that need no logits in chunks, and says how many it has taken."""
        done, silent = 0, len(feed.tokens) - feed.num_logits
        while silent - done > self.plan.widths[-1]:
            end = min(silent, done + self.plan.chunk)
            self._run([Piece(feed, done, end)], has_logits=False)
            done = end
        return done

    def _cut(self, feed: Feed, done: int) -> list[Piece]:
        width, count = self.plan.widths[-1], len(feed.tokens)
        return [Piece(feed, at, min(at + width, count)) for at in range(done, count, width)]

    def _run(self, pieces: Sequence[Piece], has_logits: bool) -> Results:
        end = max(piece.start + len(piece) for piece in pieces)
        shape = self.plan.fit(len(pieces), max(map(len, pieces)), end, has_logits)
        self.counters.padded_tokens += shape.batch * shape.width - sum(map(len, pieces))
        results = self._call(pieces, shape)
        for piece, rows in zip(pieces, results.states, strict=False):
            if (slot := piece.feed.slot) not in self._states:
                self._states[slot] = np.zeros((self.limits.context, rows.shape[-1]), np.float32)
            self._states[slot][piece.start : piece.start + len(piece)] = rows[: len(piece)]
        return results

    def _call(self, pieces: Sequence[Piece], shape: Shape) -> Results:
        with self._passes.compiler.counting(self.counters):
            return self._worker.run(pieces, shape, self._layers)
