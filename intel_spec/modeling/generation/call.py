"""One call of `generate`: from a batch and its settings, through the session, to the output."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import TextStreamer

from intel_spec.decoding.generation import Generation, Task
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.runner import Runner
from intel_spec.decoding.stats import Stats
from intel_spec.errors import UsageError
from intel_spec.modeling.generation.beams import search_beams
from intel_spec.modeling.generation.contrastive import count_new_tokens, search_contrastively
from intel_spec.modeling.generation.inputs import Batch
from intel_spec.modeling.generation.outputs import Columns, SpeculativeOutput, join_rows
from intel_spec.modeling.generation.scoring import Callbacks, Host, Scoring, needs_transformers
from intel_spec.modeling.generation.settings import Settings, max_new_tokens, pad_id
from intel_spec.modeling.generation.stop_strings import stop_at
from intel_spec.options import as_list
from intel_spec.runtime.opening.pair import Pair
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.scheduler import Scheduler, Ticket
from intel_spec.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    scheduler: Scheduler
    pair: Pair
    host: Host
    settings: Settings
    callbacks: Callbacks
    prediction: Sequence[int]
    tokenizer: Callable[[], Tokenizer]  # a model may have none

    @torch.no_grad()
    def run(self, batch: Batch) -> SpeculativeOutput:
        settings, streamer = self.settings, self.callbacks.streamer
        batch = batch.repeated(max(settings["num_beams"], settings["num_return_sequences"]))
        if streamer and (
            settings["num_beams"] > 1 or (len(batch.ids) > 1 and isinstance(streamer, TextStreamer))
        ):
            raise UsageError("This streamer takes one sequence. Pass one prompt, and no beams.")
        if not needs_transformers(settings, self.callbacks) and settings["num_beams"] == 1:
            tasks = [self._task(request) for request in self._requests(batch)]
            return self._decode_apart(self.scheduler, batch, tasks, [])
        is_padded_batch = len(batch.ids) > 1 or not batch.mask.all()
        if settings["num_beams"] == 1 and not (self.callbacks.see_the_batch and is_padded_batch):
            # A processor may call the model again, which the session's own round could not take.
            return self._decode_apart(Scheduler(), batch, *self._scored_tasks(batch))
        shapes = Stats()
        with self.pair.counting(shapes), contextlib.closing(self.pair.new_loop()) as loop:
            if settings["num_beams"] > 1:
                context = self.pair.limits.context
                output = search_beams(loop, context, self.host, batch, settings, self.callbacks)
            else:
                output = self._decode_in_step(loop, batch)
        assert output.stats
        output.stats = Stats.of_batch([output.stats, shapes])
        return output

    @torch.no_grad()
    def contrast(self, runner: Runner, batch: Batch) -> SpeculativeOutput:
        """It runs on a runner of its own, which keeps hidden states."""
        if isinstance(streamer := self.callbacks.streamer, TextStreamer) and len(batch.ids) > 1:
            raise UsageError("This streamer takes one sequence. Pass one prompt.")
        steps = count_new_tokens(runner, batch, self.settings)
        scoring = self._scoring(batch, batch.width, batch.ids)
        return search_contrastively(runner, batch, self.settings, scoring, steps, streamer)

    def _decode_apart(
        self, scheduler: Scheduler, batch: Batch, tasks: list[Task], scorings: list[Scoring]
    ) -> SpeculativeOutput:
        errors: list[Exception] = []
        tickets = [Ticket(task, on_error=errors.append) for task in tasks]
        try:
            for ticket in tickets:
                scheduler.submit(ticket, self.pair)
            columns = self._start(batch)
            is_done = False
            while not is_done:
                scheduler.step()
                if errors:
                    raise errors[0]
                is_done = all(each.is_done for each in tickets)
                generations = [each.generation for each in tickets if each.generation]
                if len(generations) == len(tickets):
                    columns.catch_up(generations)
        finally:
            scheduler.cancel(*tickets)
        return _output(columns.after(batch.ids), generations, scorings)

    def _decode_in_step(self, loop: Loop, batch: Batch) -> SpeculativeOutput:
        """Rows still draft apart, and one that is ahead sits out the next passes."""
        source = batch.ids if batch.encoder_ids is None else batch.encoder_ids
        scoring, ids = self._scoring(batch, batch.width, source), batch.ids
        tasks = [replace(self._bare_task(each), steered=True) for each in self._requests(batch)]
        generations, columns = list(map(loop.add, tasks)), self._start(batch)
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
            columns.catch_up(generations)
            ids = torch.cat([ids, torch.tensor(columns.done[-1])[:, None]], dim=1)
            for each, reason in zip(generations, scoring.stops(ids), strict=True):
                if reason and each in running:
                    each.finish(reason)
                if each.finish_reason:
                    loop.cancel(each)
        return _output(ids, generations, [scoring])

    def _requests(self, batch: Batch) -> Iterator[Request]:
        """Each row's is that of its solo run. Only the lengths count the padding."""
        settings, new_tokens = self.settings, max_new_tokens(batch.width, self.settings)
        for row, prompt in enumerate(batch.prompts()):
            options = settings | {
                "max_new_tokens": new_tokens,
                "min_length": max(0, (settings["min_length"] or 0) - batch.width + len(prompt)),
                "top_k": settings["top_k"] or 0,
                "prediction": self.prediction,
            }
            if settings["do_sample"] and settings["seed"] is None:
                options["seed"] = int(torch.randint(2**62, ()))  # so that set_seed works
            yield Request.of(
                prompt,
                options,
                self.pair.limits,
                scope=batch.scopes[row],
                source=None if batch.encoder_ids is None else batch.encoder_ids[row].tolist(),
                sample=row % settings["num_return_sequences"],
            )

    def _task(self, request: Request) -> Task:
        task = request.task(self.pair)
        if strings := as_list(request.stopping.stop_strings):
            return replace(task, stop=stop_at(strings, task.prompt, self.tokenizer(), task.stop))
        return task

    def _bare_task(self, request: Request) -> Task:
        """It leaves scores and stops to transformers, whose watermark comes after its filters."""
        rule = request.sampling.rule(request.sample, bool(self.settings["watermarking_config"]))
        return replace(request.task(self.pair), rule=rule, processor=None, stop=None)

    def _scored_tasks(self, batch: Batch) -> tuple[list[Task], list[Scoring]]:
        """Each row has processors of its own, which see no padding, as in a solo run."""
        tasks, scorings = [], []
        for request in self._requests(batch):
            source = torch.tensor([request.source or request.prompt])
            scorings.append(scoring := self._scoring(batch, len(request.prompt), source))
            processor = scoring.process_row if scoring.reads_logits else None
            stop = scoring.stop_row if scoring.criteria else None
            tasks.append(replace(self._bare_task(request), processor=processor, stop=stop))
        return tasks, scorings

    def _scoring(self, batch: Batch, length: int, source: torch.Tensor) -> Scoring:
        new_tokens = max_new_tokens(batch.width, self.settings)
        config = self.host.prepare(self.settings, length, new_tokens, batch.width - length)
        processors = self.host.processors(config, length, source, self.callbacks)
        criteria = self.host.criteria(config, self.callbacks)
        return Scoring(processors, criteria, self.settings, self.callbacks)

    def _start(self, batch: Batch) -> Columns:
        if streamer := self.callbacks.streamer:
            streamer.put(batch.ids)
        return Columns(pad_id(self.settings), streamer)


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
