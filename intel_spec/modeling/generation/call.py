"""One call of `generate`: from a batch and its settings, through the loop, to the output."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import TextStreamer

from intel_spec.decoding.generation import Generation, Task
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.stats import Stats
from intel_spec.errors import UsageError
from intel_spec.modeling.generation.beams import search_beams
from intel_spec.modeling.generation.outputs import Columns, SpeculativeOutput, join_rows
from intel_spec.modeling.generation.scoring import Callbacks, Host, Scoring
from intel_spec.modeling.generation.settings import Settings, pad_id
from intel_spec.modeling.inputs import Batch
from intel_spec.modeling.pair import Pair
from intel_spec.modeling.requests import make_request, max_new_tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    pair: Pair
    host: Host
    settings: Settings
    callbacks: Callbacks
    prediction: Sequence[int] = ()

    @torch.no_grad()
    def run(self, batch: Batch) -> SpeculativeOutput:
        settings, streamer = self.settings, self.callbacks.streamer
        batch = batch.repeated(max(settings["num_beams"], settings["num_return_sequences"]))
        if streamer and (
            settings["num_beams"] > 1 or (len(batch.ids) > 1 and isinstance(streamer, TextStreamer))
        ):
            raise UsageError("This streamer takes one sequence. Pass one prompt, and no beams.")
        shapes = Stats()
        with self.pair.counting(shapes), contextlib.closing(self.pair.new_loop()) as loop:
            if settings["num_beams"] > 1:
                context = self.pair.target.runner.limits.context
                output = search_beams(loop, context, self.host, batch, settings, self.callbacks)
            elif self.callbacks.see_the_batch and (len(batch.ids) > 1 or not batch.mask.all()):
                output = self._decode_in_step(loop, batch)
            else:
                output = self._decode_apart(loop, batch)
        assert output.stats
        output.stats = Stats.of_batch([output.stats, shapes])
        return output

    def row_requests(self, batch: Batch) -> tuple[list[Task], list[Scoring]]:
        """Each row has processors of its own, which see no padding, as in a solo run."""
        requests, scorings = [], []
        for row, request in enumerate(self._requests(batch)):
            ids = torch.tensor([request.prompt])
            source = ids if batch.encoder_ids is None else batch.encoder_ids[row : row + 1]
            scorings.append(scoring := self._scoring(batch, ids.shape[1], source))
            processor = scoring.process_row if scoring.reads_logits else None
            stop = scoring.stop_row if scoring.criteria else None
            requests.append(replace(request, processor=processor, stop=stop))
        return requests, scorings

    def _decode_apart(self, loop: Loop, batch: Batch) -> SpeculativeOutput:
        requests, scorings = self.row_requests(batch)
        generations, columns = self._start(loop, batch, requests)
        while loop.active:
            for generation in loop.step():
                if generation.error:
                    raise generation.error
            columns.catch_up()
        return _output(columns.after(batch.ids), generations, scorings)

    def _decode_in_step(self, loop: Loop, batch: Batch) -> SpeculativeOutput:
        """Rows still draft apart, and one that is ahead sits out the next passes."""
        source = batch.ids if batch.encoder_ids is None else batch.encoder_ids
        scoring, ids = self._scoring(batch, batch.width, source), batch.ids
        requests = [replace(each, steered=True) for each in self._requests(batch)]
        generations, columns = self._start(loop, batch, requests)
        while running := list(loop.active):
            while not all(each.has_logits for each in running):
                loop.step()
            blank = np.zeros_like(running[0].logits())
            logits = [each.logits() if each.has_logits else blank for each in generations]
            for each, scores in zip(
                generations, scoring.process(ids, np.stack(logits)), strict=True
            ):
                if each.has_logits:
                    each.commit(each.decide(scores))
            columns.catch_up()
            ids = torch.cat([ids, torch.tensor(columns.done[-1])[:, None]], dim=1)
            for each, reason in zip(generations, scoring.stops(ids), strict=True):
                if reason and each in running:
                    each.finish(reason)
                if each.finish_reason:
                    loop.cancel(each)
        return _output(ids, generations, [scoring])

    def _requests(self, batch: Batch) -> list[Task]:
        samples = self.settings["num_return_sequences"]
        return [
            replace(
                make_request(prompt, batch.width, self.settings, self.pair, row % samples),
                prediction=self.prediction,
                scope=batch.scopes[row],
            )
            for row, prompt in enumerate(batch.prompts())
        ]

    def _scoring(self, batch: Batch, length: int, source: torch.Tensor) -> Scoring:
        new_tokens = max_new_tokens(batch.width, self.settings)
        config = self.host.prepare(self.settings, length, new_tokens, batch.width - length)
        processors = self.host.processors(config, length, source, self.callbacks)
        criteria = self.host.criteria(config, self.callbacks)
        return Scoring(processors, criteria, self.settings, self.callbacks)

    def _start(
        self, loop: Loop, batch: Batch, requests: list[Task]
    ) -> tuple[list[Generation], Columns]:
        generations, streamer = [loop.add(each) for each in requests], self.callbacks.streamer
        if streamer:
            streamer.put(batch.ids)
        return generations, Columns(generations, pad_id(self.settings), streamer)


def _output(
    sequences: torch.Tensor, generations: list[Generation], scorings: list[Scoring]
) -> SpeculativeOutput:
    for each in generations:
        if each.is_cut_by_context:
            logger.warning("The answer stops at the context's end, %d tokens.", len(each.tokens))
    return SpeculativeOutput(
        sequences,
        Stats.of_batch([each.stats for each in generations]),
        [str(each.finish_reason) for each in generations],
        join_rows([each.scores for each in scorings]),
        join_rows([each.logits for each in scorings]),
    )
