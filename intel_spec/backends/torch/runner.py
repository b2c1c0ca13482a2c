"""Pads ragged feeds to planned shapes. The padding never leaves this file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from intel_spec.backends.torch.shapes import Shape, ShapePlan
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

# Past dynamo's own limit of 8 shapes for one function, fullgraph=True raises.
_ANY_NUMBER_OF_SHAPES = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}


@dataclass
class DeviceLogits:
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
    def __init__(
        self,
        step: Callable[..., Sequence[Tensor]],
        plan: ShapePlan,
        vocabulary: int,
        device: torch.device,
        compiles: bool,
    ) -> None:
        self.limits = Limits(
            plan.buckets[-1], vocabulary, plan.widths, plan.batches[-1], plan.chunk
        )
        self.counters = Counters()
        self.plan = plan
        self.shorten: Callable[[int], Callable[..., Sequence[Tensor]]] | None = None
        self._compiles = compiles
        self._step, self._device = step, device
        self._uncompiled = set(plan.shapes() if compiles else ())
        self._free = list(reversed(range(plan.batches[-1])))
        self._cached = {bucket: torch.arange(bucket, device=device) for bucket in plan.buckets}

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        return self._free.pop()

    def early_exit(self, layers: int) -> "StaticRunner":
        """On the same weights, cache and slots."""
        assert self.shorten
        vocabulary, compiles = self.limits.vocabulary, self._compiles
        runner = StaticRunner(self.shorten(layers), self.plan, vocabulary, self._device, compiles)
        runner._free = self._free
        return runner

    def release(self, slot: Slot) -> None:
        self._free.append(slot)

    def warm_up(self) -> None:
        slot = self.open()
        for shape in self.plan.shapes():
            if shape in self._uncompiled:
                self.call([Feed(slot, 0, [0])], shape)
        self.release(slot)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        results = {feed.slot: DeviceLogits([], []) for feed in feeds}
        queues = [list(self._cut(self._prefill(feed))) for feed in feeds]
        while pieces := [queue.pop(0) for queue in queues if queue]:
            logits, picks = self._run(pieces, has_logits=True)
            # HPU Graphs write the next pass's outputs into the same tensors.
            logits, picked = logits.clone(), picks.tolist()
            for index, piece in enumerate(pieces):
                wanted = slice(len(piece.tokens) - piece.num_logits, len(piece.tokens))
                results[piece.slot].rows += logits[index].unbind()[wanted]
                results[piece.slot].picks += picked[index][wanted]
        return list(results.values())

    @torch.no_grad()
    def call(self, pieces: Sequence[Feed], shape: Shape) -> Sequence[Tensor]:
        # A spare row repeats the first, so it writes the same values to the same places.
        rows = [*pieces, *[pieces[0]] * (shape.batch - len(pieces))]
        tokens = [[*row.tokens, *[0] * (shape.width - len(row.tokens))] for row in rows]
        values = tokens, [row.start for row in rows], [row.slot for row in rows]
        inputs = [torch.tensor(each, device=self._device) for each in values]
        if shape not in self._uncompiled:
            return self._step(*inputs, self._cached[shape.bucket], shape.has_logits)
        with torch._dynamo.config.patch(_ANY_NUMBER_OF_SHAPES):
            outputs = self._step(*inputs, self._cached[shape.bucket], shape.has_logits)
        self._uncompiled.remove(shape)
        self.counters.compilations += 1
        return outputs

    def _prefill(self, feed: Feed) -> Feed:
        """Writes the tokens that need no logits in chunks, and returns the rest."""
        done, silent = 0, len(feed.tokens) - feed.num_logits
        while silent - done > self.plan.widths[-1]:
            end = min(silent, done + self.plan.chunk)
            self._run([Feed(feed.slot, feed.start + done, feed.tokens[done:end])], has_logits=False)
            done = end
        return Feed(feed.slot, feed.start + done, feed.tokens[done:], feed.num_logits)

    def _cut(self, feed: Feed) -> Iterator[Feed]:
        width = self.plan.widths[-1]
        return (feed.piece(at, at + width) for at in range(0, len(feed.tokens), width))

    def _run(self, pieces: Sequence[Feed], has_logits: bool) -> Sequence[Tensor]:
        lengths = [len(piece.tokens) for piece in pieces]
        end = max(piece.start + len(piece.tokens) for piece in pieces)
        shape = self.plan.fit(len(pieces), max(lengths), end, has_logits)
        self.counters.padded_tokens += shape.batch * shape.width - sum(lengths)
        return self.call(pieces, shape)
