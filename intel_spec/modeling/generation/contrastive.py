"""Contrastive search (Su et al., 2022) takes a likely token that is unlike those before it.

It needs each candidate's hidden state, so all the candidates go through the target in one pass.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from intel_spec.decoding.head_runner import TappedRunner
from intel_spec.decoding.loop import check_prompt
from intel_spec.decoding.runner import (
    SLOT_SLACK,
    Feed,
    Floats,
    ForkingRunner,
    HostLogits,
    NotFiniteError,
    Ranking,
    Runner,
    Slot,
    TreeRunner,
)
from intel_spec.errors import UsageError
from intel_spec.modeling.generation.inputs import Batch
from intel_spec.modeling.generation.outputs import (
    Columns,
    SpeculativeOutput,
    join_rows,
    search_stats,
)
from intel_spec.modeling.generation.scoring import Scoring
from intel_spec.modeling.generation.settings import Settings, eos_ids, max_new_tokens, pad_id

logger = logging.getLogger(__name__)


@dataclass
class _Row:
    slots: list[Slot]  # its own, and then any forks that it has to give back
    logits: Floats  # for its next token
    directions: Floats  # of the hidden states of all its tokens
    reason: str | None = None
    candidates: Ranking = field(default_factory=list)


def count_new_tokens(runner: Runner, batch: Batch, settings: Settings) -> int:
    """Also refuses what the runner has no room for."""
    limits, prompts, count = runner.limits, batch.prompts(), settings["top_k"]
    if count > SLOT_SLACK:
        raise UsageError(f"Contrastive search takes a top_k of up to {SLOT_SLACK}. Lower it.")
    if len(prompts) > (limits.slots or len(prompts)):
        raise UsageError(f"Contrastive search takes {limits.slots} rows here. Raise max_batch.")
    for prompt in prompts:
        check_prompt(prompt, limits)
    # A static cache has no places for candidates past the context's end.
    room = limits.context - max(map(len, prompts)) - (count - 1 if limits.widths else 0)
    if room < 1:
        raise UsageError("The context has no room for top_k candidates. Shorten the prompt.")
    if room < (wanted := max_new_tokens(batch.width, settings)):
        logger.warning("The search stops at the context's end, after %d tokens at most.", room)
    return min(room, wanted)


def search_contrastively(
    runner: Runner, batch: Batch, settings: Settings, scoring: Scoring, steps: int, streamer: Any
) -> SpeculativeOutput:
    """The runner must keep each token's state after the final norm."""
    times, rows, ends = [time.perf_counter()], list[_Row](), eos_ids(settings)
    unread = np.zeros(0, np.float32)
    try:
        for prompt in batch.prompts():
            rows.append(row := _Row([runner.open()], unread, unread))
            row.logits = runner.forward([Feed(row.slots[0], 0, prompt)])[0].row(0)
            row.directions = _directions(runner, row.slots[0], 0, len(prompt))
        columns = Columns(batch.ids, pad_id(settings), streamer)
        while len(times) <= steps and (running := [each for each in rows if not each.reason]):
            scores = scoring.process(columns.ids, np.stack([each.logits for each in rows]))
            for row, own in zip(rows, scores, strict=True):
                if not np.isfinite(own.max()):
                    raise NotFiniteError
                ranked = HostLogits(own[None]).top(0, settings["top_k"])
                row.candidates = [each for each in ranked if own[each[0]] > -np.inf]
            chosen = iter(_choose(runner, running, settings["penalty_alpha"]))
            tokens = [None if each.reason else next(chosen) for each in rows]
            columns.add(tokens)
            for row, token, reason in zip(rows, tokens, scoring.stops(columns.ids), strict=True):
                row.reason = row.reason or ("stop" if token in ends else reason)
            times.append(time.perf_counter())
    finally:
        for slot in (slot for row in rows for slot in row.slots):
            runner.release(slot)
    prompt_tokens = int(batch.mask.sum())
    new = sum(len(row.directions) for row in rows) - prompt_tokens
    stats = search_stats(prompt_tokens, new, len(rows), times)
    reasons = [row.reason or "length" for row in rows]
    return SpeculativeOutput(
        columns.ids, stats, reasons, join_rows([scoring.scores]), join_rows([scoring.logits])
    )


def _choose(runner: Runner, rows: Sequence[_Row], alpha: float) -> list[int]:
    """Runs one pass, and leaves each row's cache with its winner."""
    plans = [_feeds(runner, row) for row in rows]
    results, winners = iter(runner.forward([feed for plan in plans for feed in plan])), []
    for row, feeds in zip(rows, plans, strict=True):
        start, (tokens, chances) = len(row.directions), zip(*row.candidates, strict=True)
        logits = [
            each.row(n)
            for feed in feeds
            for each in [next(results)]
            for n in range(feed.num_logits)
        ]
        own = np.concatenate(
            [_directions(runner, f.slot, start, start + f.num_logits) for f in feeds]
        )
        likeness = (own @ row.directions.T).max(axis=1)
        best = int(np.argmax((1 - alpha) * np.array(chances) - alpha * likeness))
        if runner.limits.trees:
            cast(TreeRunner, runner).keep_path(row.slots[0], start, [start + best])
        else:
            row.slots.insert(0, row.slots.pop(1 + best))
            while row.slots[1:]:
                runner.release(row.slots.pop())
        row.logits, row.directions = logits[best], np.concatenate([row.directions, own[[best]]])
        winners.append(tokens[best])
    return winners


def _feeds(runner: Runner, row: _Row) -> list[Feed]:
    """The candidates are a tree of one level or, where there are no tree masks, forks."""
    start, tokens, [slot] = len(row.directions), [token for token, _ in row.candidates], row.slots
    if runner.limits.trees:
        return [Feed(slot, start, tokens, len(tokens), [-1] * len(tokens), start)]
    row.slots += [cast(ForkingRunner, runner).fork(slot, start) for _ in tokens]
    return [Feed(fork, start, [token]) for fork, token in zip(row.slots[1:], tokens, strict=True)]


def _directions(runner: Runner, slot: Slot, start: int, end: int) -> Floats:
    states = cast(TappedRunner, runner).states(slot, start, end)
    lengths: Floats = np.linalg.norm(states, axis=1, keepdims=True)
    return states / lengths
