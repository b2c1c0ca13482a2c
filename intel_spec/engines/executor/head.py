"""Runs each stage of a drafting head as one call of the executor."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, assert_never

import numpy as np

from intel_spec.decoding.head_runner import Outcome, Rows, Stage
from intel_spec.decoding.runner import EncoderInput, Limits, Slot
from intel_spec.engines.base.heads import HeadBase
from intel_spec.engines.executor.logits import ExecutorLogits
from intel_spec.engines.executor.pool import Pool
from intel_spec.engines.executor.program.layout import Layout
from intel_spec.engines.executor.program.ops import ExecutorModel, ExecutorOps
from intel_spec.kernels.executor import AXES, LayerCache, Program, c_array
from intel_spec.models.heads.description import DraftHead

_NOTHING = np.zeros((0, 0), np.float32)


class ExecutorHead(HeadBase):
    """A drafting head on the executor, with a program for each stage."""

    def __init__(self, model: ExecutorModel, head: DraftHead, limits: Limits) -> None:
        self._pool = Pool(Layout(head, forgets=False).shapes, np.float16, self._unlocate)
        super().__init__(head, replace(limits, forks=True, token_bytes=self._pool.token_bytes))
        self.model, self.pages = model, self._pool.pages
        self._stages = functools.cache(self._program_of)
        self._layers: Any = None

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        return self.pages.open()

    def fork(self, slot: Slot, length: int) -> Slot:
        return self.pages.fork(slot, length)

    def release(self, slot: Slot) -> None:
        self.pages.release(slot)

    def _program_of(self, stage: Stage) -> tuple[Program, list[int]]:
        """All stages share one cache. Each gives its logits and its states, if it has those."""
        head, ops = self.head, ExecutorOps(self.model, Layout(self.head, forgets=False))
        match stage:
            case "read":
                results = head.read(ops, ops.given(head.state_width))
            case "step":
                results = head.step(ops, ops.given(head.carried_width) if head.joint else None)
            case "follow":
                assert head.follower
                results = head.follower.forward(ops, ops.given(head.width))
            case _:
                assert_never(stage)
        return ops.program(results)

    def _run(self, stage: Stage, parts: Sequence[Rows]) -> list[Outcome]:
        (program, wanted), layout = self._stages(stage), self._lay_out(stage, parts)
        if self._layers is None:
            self._layers = c_array(LayerCache, self._pool.layers())
        states = [row for part in parts if part.states is not None for row in part.states]
        results = program.run(layout, self._layers, wanted, self.model.team, (), states)
        logits, carried = [*results, _NOTHING, _NOTHING][:2]
        outcomes, first = [], 0
        for part in parts:
            rows, first = slice(first, first + part.scored), first + part.scored
            outcomes.append(Outcome(ExecutorLogits(logits[rows], program), carried[rows]))
        return outcomes

    def _lay_out(self, stage: Stage, parts: Sequence[Rows]) -> dict[str, list[int]]:
        layout: dict[str, list[int]] = defaultdict(list, token_begins=[0], page_begins=[0])
        writes = stage == "read" or (stage == "step" and self.head.manner != "assistant")
        for part in parts:
            count = len(part.tokens)
            if writes:
                self.pages.prepare_write(part.slot, part.place, part.place + count)
            layout["token_ids"] += part.tokens
            layout["positions"] += (part.position + n // AXES for n in range(AXES * count))
            layout["parents"] += range(-1, count - 1)
            layout["past_lengths"].append(part.place)
            layout["pages"] += self.pages[part.slot]
            layout["token_begins"].append(end := len(layout["token_ids"]))
            layout["page_begins"].append(len(layout["pages"]))
            layout["picked"] += range(end - part.scored, end)
        return layout

    def _unlocate(self) -> None:
        self._layers = None
