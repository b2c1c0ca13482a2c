"""Runs each pass as one call of the executor."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from intel_spec.decoding.embedded import embeddings_of
from intel_spec.decoding.runner import SLOT_SLACK, Feed, Floats, Limits, Logits, Slot
from intel_spec.engines.base.engine import check_exit
from intel_spec.engines.base.paged.runner import PagedRunner
from intel_spec.engines.executor.cache import ExecutorCache
from intel_spec.engines.executor.logits import ExecutorLogits
from intel_spec.engines.executor.program.layout import Layout
from intel_spec.engines.executor.program.ops import ExecutorModel, ExecutorOps
from intel_spec.errors import UsageError
from intel_spec.kernels.executor import Program
from intel_spec.models.layers.description import Tap


class ExecutorRunner(PagedRunner):
    """A described model on the executor."""

    def __init__(
        self,
        model: ExecutorModel,
        limits: Limits,
        cache: ExecutorCache,
        taps: Sequence[Tap] = (),
        commits: bool = True,
    ) -> None:
        """One that runs only some layers must commit nothing, as the others would stay behind."""
        own = replace(limits, resumes=cache.forgets, embeds=True, slot_tokens=cache.slot_tokens)
        super().__init__(own, cache, model.description.tapped_width(taps))
        self.cache, self.model, self._commits = cache, model, commits
        self._program, self._results = _program_of(model, taps)
        self._long_program = self._program
        if limits.short_context:
            self._long_program = _program_of(replace(model, is_long=True), taps)[0]
        if not commits:  # and it cannot read a text again, so it follows the whole model's side
            self.limits = replace(self.limits, short_context=None)

    def early_exit(self, layers: int) -> "ExecutorRunner":
        """Runs the first layers with the head, on the same weights, cache and slots."""
        whole = self.model.description
        check_exit(layers, len(whole.blocks))
        short = replace(self.model, description=replace(whole, blocks=whole.blocks[:layers]))
        return ExecutorRunner(short, self.limits, self.cache, commits=False)

    def skipping(self, blocks: Collection[int]) -> "ExecutorRunner":
        """Runs all the other layers, likewise."""
        slim = replace(self.model, skipped=frozenset(blocks))
        return ExecutorRunner(slim, self.limits, self.cache, commits=False)

    def limit_cache(self, tokens: int) -> None:
        self.cache.limit(tokens)
        self.limits = replace(self.limits, slot_tokens=self.cache.slot_tokens)
        if tokens < (least := 2 * SLOT_SLACK + self.limits.slot_tokens):
            size = least * self.limits.token_bytes / 1e9
            raise UsageError(
                f"cache_size leaves no room beside the model's states. Give it over {size:.2g} GB."
            )
        super().limit_cache(tokens)

    def resumable(self, slot: Slot, length: int) -> int:
        return self.cache.sequences[slot].resumable(length) if self.cache.forgets else length

    def remember_after(self, tokens: Collection[int]) -> None:
        self.cache.policy.turn_ends = tokens

    def _go_back(self, slot: Slot, length: int) -> int:
        known = self.resumable(slot, length)
        if self.cache.forgets:
            self.cache.sequences[slot].go_back(known)
        return known

    def _as_logits(self, values: Floats) -> Logits:
        return ExecutorLogits(values, self._program)

    def _run(self, pieces: Sequence[Feed]) -> list[Floats]:
        cache, layout = self.cache, self._lay_out(pieces)
        steps = {
            memory: memory.begin(piece, cache.texts[piece.slot].tokens, self._commits)
            for piece in pieces
            if (memory := cache.sequences.get(piece.slot))
        }
        layout["pages"] += cache.window_pages(pieces)
        layout["ngram_rows"] = self._ngram_rows(pieces)
        histories = [step.history for step in steps.values() if step.history]
        given = self._results, self.model.team, histories, embeddings_of(layout["token_ids"])
        program = self._long_program if self._is_long(pieces[0]) else self._program
        results = program.run(layout, cache.layers, *given, [piece.mask for piece in pieces])
        for memory, step in steps.items():
            memory.end(step)
        return results

    def _ngram_rows(self, pieces: Sequence[Feed]) -> list[int]:
        tables, rows = self.model.description.ngram_tables, list[int]()
        for piece in pieces if tables else ():
            before = self.cache.texts[piece.slot].tokens[: piece.start]
            parents = piece.parents or range(-1, len(piece.tokens) - 1)
            found = [each.look_up(before, piece.tokens, parents) for each in tables]
            rows += np.hstack(found).ravel().tolist()
        return rows


def _program_of(model: ExecutorModel, taps: Sequence[Tap]) -> tuple[Program, list[int]]:
    """Also returns the buffers of the logits, and of each tap."""
    description = model.packed.fit(model.description)
    ops = ExecutorOps(model, Layout(description))
    return ops.program(description.forward(ops, taps, model.skipped))
