"""One call of `generate`: from a batch and its settings to the output."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import TextStreamer

from intel_spec.decoding.generation import Task
from intel_spec.decoding.runner import Runner
from intel_spec.decoding.stats import Stats
from intel_spec.errors import UsageError
from intel_spec.modeling.generation.contrastive import count_new_tokens, search_contrastively
from intel_spec.modeling.generation.inputs import Batch
from intel_spec.modeling.generation.internals import Host
from intel_spec.modeling.generation.outputs import Columns, SpeculativeOutput, output_of
from intel_spec.modeling.generation.scoring import Callbacks, Scoring, needs_transformers
from intel_spec.modeling.generation.settings import Settings, max_new_tokens, pad_id
from intel_spec.modeling.generation.steered import decode_in_step, search_beams
from intel_spec.modeling.generation.stop_strings import stop_at
from intel_spec.options import as_list
from intel_spec.runtime.opening.pair import Pair
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.scheduler import Scheduler, Ticket
from intel_spec.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Call:
    """A call decodes as requests on a scheduler, by steering a loop, or by contrastive search."""

    pair: Pair
    host: Host
    settings: Settings
    callbacks: Callbacks
    prediction: Sequence[int]
    tokenizer: Callable[[], Tokenizer]  # a model may have none

    @torch.no_grad()
    def run(self, batch: Batch) -> SpeculativeOutput:
        beams = self.settings["num_beams"]
        batch = batch.repeated(max(beams, self.settings["num_return_sequences"]))
        self._check_streamer(batch)
        is_one_text = len(batch.ids) == 1 and batch.mask.all()
        if beams > 1 or (self.callbacks.see_the_batch and not is_one_text):
            return self._steer(batch)
        return self._schedule(batch)

    @torch.no_grad()
    def contrast(self, runner: Runner, batch: Batch) -> SpeculativeOutput:
        """It runs on a runner of its own, which keeps hidden states."""
        self._check_streamer(batch)
        steps = count_new_tokens(runner, batch, self.settings)
        scoring, streamer = self._scoring(batch, batch.width, batch.ids), self.callbacks.streamer
        return search_contrastively(runner, batch, self.settings, scoring, steps, streamer)

    def _schedule(self, batch: Batch) -> SpeculativeOutput:
        """Each call has its own scheduler, since a callback may call the model within a round."""
        scheduler, errors, scorings = Scheduler(), list[Exception](), list[Scoring]()
        tasks = [self._task(batch, request, scorings) for request in self._requests(batch)]
        tickets = [Ticket(task, on_error=errors.append) for task in tasks]
        try:
            for ticket in tickets:
                scheduler.submit(ticket, self.pair)
            columns = self._columns(batch)
            while not all(each.is_done for each in tickets):
                scheduler.step()
                if errors:
                    raise errors[0]
                rows = [each.generation for each in tickets if each.generation]
                if len(rows) == len(tickets):
                    columns.catch_up(rows)
        finally:
            scheduler.cancel_all()
        return output_of(columns.ids, rows, scorings)

    def _steer(self, batch: Batch) -> SpeculativeOutput:
        pair, settings, shapes = self.pair, self.settings, Stats()
        with pair.counting(shapes), contextlib.closing(pair.new_loop()) as loop:
            if settings["num_beams"] > 1:
                context = pair.limits.context
                output = search_beams(loop, context, self.host, batch, settings, self.callbacks)
            else:
                scoring = self._scoring(batch, batch.width, batch.source)
                tasks = [self._bare_task(request) for request in self._requests(batch)]
                output = decode_in_step(loop, tasks, scoring, self._columns(batch))
        assert output.stats
        output.stats = Stats.of_batch([output.stats, shapes])
        return output

    def _check_streamer(self, batch: Batch) -> None:
        streamer = self.callbacks.streamer
        takes_one = self.settings["num_beams"] > 1 or isinstance(streamer, TextStreamer)
        if streamer and takes_one and len(batch.ids) > 1:
            raise UsageError("This streamer takes one sequence. Pass one prompt, and no beams.")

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

    def _task(self, batch: Batch, request: Request, scorings: list[Scoring]) -> Task:
        """A row that needs transformers' chain adds its own, which sees no padding, to the list."""
        if needs_transformers(self.settings, self.callbacks):
            source = torch.tensor([request.source or request.prompt])
            scorings.append(scoring := self._scoring(batch, len(request.prompt), source))
            processor = scoring.process_row if scoring.reads_logits else None
            stop = scoring.stop_row if scoring.criteria else None
            return replace(self._bare_task(request), processor=processor, stop=stop)
        task = request.task(self.pair)
        if strings := as_list(request.stopping.stop_strings):
            return replace(task, stop=stop_at(strings, task.prompt, self.tokenizer(), task.stop))
        return task

    def _bare_task(self, request: Request) -> Task:
        """It leaves scores and stops to transformers, whose watermark comes after its filters."""
        rule = request.sampling.rule(request.sample, bool(self.settings["watermarking_config"]))
        return replace(request.task(self.pair), rule=rule, processor=None, stop=None)

    def _scoring(self, batch: Batch, length: int, source: torch.Tensor) -> Scoring:
        new_tokens = max_new_tokens(batch.width, self.settings)
        config = self.host.prepare(self.settings, length, new_tokens, batch.width - length)
        processors = self.host.processors(config, length, source, self.callbacks)
        criteria = self.host.criteria(config, self.callbacks)
        return Scoring(processors, criteria, self.settings, self.callbacks)

    def _columns(self, batch: Batch) -> Columns:
        return Columns(batch.ids, pad_id(self.settings), self.callbacks.streamer)
