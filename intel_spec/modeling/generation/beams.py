"""Beam search is transformers' own. The loop supplies its logits, and forks each beam's cache."""

import logging
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput

from intel_spec.decoding.generation import Generation, Task
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.prefixes import Scope
from intel_spec.decoding.stats import Stats
from intel_spec.modeling.generation.inputs import Batch
from intel_spec.modeling.generation.outputs import SpeculativeOutput
from intel_spec.modeling.generation.scoring import Callbacks, Host
from intel_spec.modeling.generation.settings import Settings, eos_ids, max_new_tokens

logger = logging.getLogger(__name__)


class _Beams:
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
        for dead in parents.values():
            self._loop.cancel(dead)
        while not all(beam.has_logits for beam in self._live.values()):
            self._loop.step()
        self.times.append(time.perf_counter())
        for beam in self._live.values():
            beam.check_logits()
        logits = np.stack([self._live[key].logits() for key in keys])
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
    source = batch.ids if batch.encoder_ids is None else batch.encoder_ids
    processors = host.processors(config, batch.width, source[:: config.num_beams], callbacks)
    beams = _Beams(loop, batch, new_tokens)
    # The search needs no more of the config, and would ask an encoder-decoder for its attentions.
    sizes = SimpleNamespace(is_encoder_decoder=False, get_text_config=host.config.get_text_config)
    with torch.random.fork_rng(devices=[], enabled=settings["seed"] is not None):
        if settings["seed"] is not None:
            torch.manual_seed(settings["seed"])
        found = Host(sizes, beams)._beam_search(
            batch.ids, processors, host.criteria(config, callbacks), config, False, use_cache=True
        )
    steps = len(beams.times) - 1
    stats = Stats(
        prompt_tokens=int(batch.mask.sum()) // config.num_beams,
        new_tokens=steps,
        target_passes=steps,
        decoded_tokens=steps - 1,
        first_token_seconds=beams.times[1] - beams.times[0],
        decode_seconds=beams.times[-1] - beams.times[1],
    )
    answers, ends = found.sequences[:, batch.width :].tolist(), set(eos_ids(settings))
    reasons = ["stop" if ends.intersection(answer) else "length" for answer in answers]
    names = "scores", "logits", "sequences_scores", "beam_indices"
    return SpeculativeOutput(found.sequences, stats, reasons, *map(found.get, names))
