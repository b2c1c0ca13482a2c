"""Decoding in which the caller picks the tokens: beam search, and callbacks of a whole batch."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput

from intel_spec.decoding.generation import Generation, Task
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.runner import Floats
from intel_spec.decoding.scopes import Scope
from intel_spec.modeling.generation.inputs import Batch
from intel_spec.modeling.generation.internals import Host
from intel_spec.modeling.generation.outputs import (
    Columns,
    SpeculativeOutput,
    output_of,
    search_stats,
)
from intel_spec.modeling.generation.scoring import Callbacks, Scoring
from intel_spec.modeling.generation.settings import Settings, eos_ids, max_new_tokens

logger = logging.getLogger(__name__)


def _next_logits(loop: Loop, rows: Sequence[Generation]) -> Floats:
    """Drives the loop until each running row has logits. One that has ended gets zeros.

    Rows still draft apart, and one that is ahead sits out the passes. Any other sequence ends.
    """
    for each in list(loop.active):
        if each.finish_reason or each not in rows:
            loop.cancel(each)
    while not all(each.has_logits for each in loop.active):
        loop.step()
    blank = np.zeros_like(loop.active[0].logits())
    return np.stack([each.logits() if each.has_logits else blank for each in rows])


def decode_in_step(
    loop: Loop, tasks: Sequence[Task], scoring: Scoring, columns: Columns
) -> SpeculativeOutput:
    """The processors and criteria see the whole padded batch, once for each position."""
    rows = [loop.add(replace(task, steered=True)) for task in tasks]
    while running := [each for each in rows if not each.finish_reason]:
        scores = scoring.process(columns.ids, _next_logits(loop, rows))
        for each, own in zip(rows, scores, strict=True):
            if each in running:
                each.commit(each.decide(own))
        columns.catch_up(rows)
        for each, reason in zip(rows, scoring.stops(columns.ids), strict=True):
            if reason and each in running:
                each.finish(reason)
    return output_of(columns.ids, rows, [scoring])


class _Beams:
    """This is the model that transformers' beam search calls. Each beam forks a cache."""

    def __init__(self, loop: Loop, batch: Batch, new_tokens: int) -> None:
        self._loop, self._batch, self._new_tokens = loop, batch, new_tokens
        self._prompts = batch.prompts()
        self._live: dict[tuple[Scope | None, tuple[int, ...]], Generation] = {}
        self.times = [time.perf_counter()]

    def __call__(self, input_ids: torch.Tensor, **_: Any) -> CausalLMOutput:
        answers = input_ids[:, self._batch.width :].tolist()
        rows = zip(self._batch.scopes, self._prompts, answers, strict=True)
        keys = [(scope, (*prompt, *answer)) for scope, prompt, answer in rows]
        parents, self._live = self._live, {}
        for scope, tokens in dict.fromkeys(keys):
            if beam := parents.pop((scope, tokens[:-1]), None):
                beam.commit(tokens[-1])
            else:
                beam = self._loop.add(Task(tokens, self._new_tokens, scope=scope, steered=True))
            self._live[scope, tokens] = beam
        logits = _next_logits(self._loop, [self._live[key] for key in keys])
        self.times.append(time.perf_counter())
        for beam in self._live.values():
            beam.check_logits()
        return CausalLMOutput(logits=torch.from_numpy(logits)[:, None])


def search_beams(
    loop: Loop, context: int, host: Host, batch: Batch, settings: Settings, callbacks: Callbacks
) -> SpeculativeOutput:
    """`batch` has a row for each beam."""
    longest = int(batch.mask.sum(1).max())
    new_tokens = max(1, min(max_new_tokens(batch.width, settings), context - longest))
    if new_tokens < max_new_tokens(batch.width, settings):
        logger.warning("The beams stop at the context's end, %d tokens, at the latest.", context)
    config = host.prepare(settings, batch.width, new_tokens, 0)
    config.return_dict_in_generate = True
    processors = host.processors(config, batch.width, batch.source[:: config.num_beams], callbacks)
    beams, criteria = _Beams(loop, batch, new_tokens), host.criteria(config, callbacks)
    with torch.random.fork_rng(devices=[], enabled=settings["seed"] is not None):
        if settings["seed"] is not None:
            torch.manual_seed(settings["seed"])
        found = host.search_beams(beams, batch.ids, processors, criteria, config)
    prompt_tokens = int(batch.mask.sum()) // config.num_beams
    stats = search_stats(prompt_tokens, len(beams.times) - 1, 1, beams.times)
    answers, ends = found.sequences[:, batch.width :].tolist(), set(eos_ids(settings))
    reasons = ["stop" if ends.intersection(answer) else "length" for answer in answers]
    names = "scores", "logits", "sequences_scores", "beam_indices"
    return SpeculativeOutput(found.sequences, stats, reasons, *map(found.get, names))
