"""Follows one answer token by token: its steering before each, and its text after it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from intel_spec.decoding.generation import FinishReason, Generation, Task
from intel_spec.decoding.runner import Floats, log_softmax
from intel_spec.options import as_list
from intel_spec.runtime.answer import Delta, Logprob
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.steering import Steering, ThoughtCloser
from intel_spec.text.chat.turns import Written
from intel_spec.text.detokenizer import Detokenizer
from intel_spec.text.reply import Stops
from intel_spec.text.tokenizer import Tokenizer
from intel_spec.text.tools.finder import CallFinder
from intel_spec.text.tools.thoughts import CallsInThought

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class AnswerBuilder:
    """This adds the callbacks that need text to a task, and makes a delta of each token."""

    def __init__(self, request: Request, task: Task, tokenizer: Tokenizer) -> None:
        reading, added = request.reading, tokenizer.added
        self._reading, self._inner, self._tokenizer = reading, task, tokenizer
        before = request.prompt if reading.continues_prompt else ()
        self._detokenizer = Detokenizer(tokenizer, before)
        self._markers = {added[name]: name for name in reading.syntax.markers if name in added}
        self._splitter = reading.syntax.splitter(reading.phase)
        self._thoughts = CallsInThought(reading.syntax, reading.schemas)
        self._stops = Stops(as_list(request.stopping.stop_strings))
        self._calls = CallFinder(
            reading.syntax, reading.schemas, reading.most_calls, reading.must_call
        )
        is_steered = request.grammar or reading.most_thinking is not None
        self._steering = Steering(request, task.eos_token_ids, tokenizer) if is_steered else None
        self._closer = ThoughtCloser.of(request, tokenizer)
        self._check, self._said = request.grammar.check if request.grammar else None, list[str]()
        self._written, self._thought = list[int](), list[str]()
        self._logits: Floats | None = None
        # Those of the prompt wait for the first delta. Nothing predicts its first token.
        self._logprobs = [Logprob(request.prompt[0], math.nan, [])] if reading.scores_prompt else []
        self._deltas: list[Delta] = []
        self._taken, self._is_finished = 0, False

    def task(self) -> Task:
        """It is not kept, since the cycle would hold each finished answer until a collection."""
        reads = self._steering or self._closer or self._reading.logprobs is not None
        return replace(
            self._inner,
            processor=self._score if reads else self._inner.processor,
            stop=self._read,
            guide=self._steering,
            scorer=self._note if self._reading.scores_prompt else None,
        )

    def take(self, generation: Generation) -> list[Delta]:
        """Returns what is new since the last call."""
        if reason := generation.finish_reason:
            self._deltas = self._deltas or [Delta()]
            # Under a grammar, half of a call would break its schema.
            self._finish(is_cut=reason != "stop" or bool(self._check and self._stops.is_reached))
            if is_call := bool(self._calls.calls and reason == "stop"):
                self._remember()
            self._deltas[-1].finish_reason = "tool_calls" if is_call else reason
            self._deltas[-1].stop_string = self._stops.reached
        deltas, self._deltas = self._deltas, []
        for delta, origin in zip(deltas, generation.origins[self._taken :], strict=False):
            delta.origin = origin
        for delta in deltas:
            delta.stats = generation.stats
        self._taken += len(deltas)
        return deltas

    def _score(self, tokens: Sequence[int], logits: Floats) -> Floats:
        self._logits = logits
        scores = self._inner.processor(tokens, logits) if self._inner.processor else logits
        if self._closer and not (self._thoughts.may_end_in_call or self._thoughts.has_answer):
            if self._splitter.phase == "thinking":
                scores = self._closer.redirect(scores, tokens[-1])
            elif any(self._thought):
                scores = self._closer.without_ends(scores)
        allowed = self._steering.allowed() if self._steering else None
        return scores if allowed is None else np.where(allowed, scores, -np.inf)

    def _note(self, token: int, logits: Floats | None) -> None:
        if self._reading.logprobs is not None and logits is not None:
            self._logprobs.append(_logprob(logits, token, self._reading.logprobs))

    def _read(self, tokens: Sequence[int]) -> FinishReason | None:
        token, phase = tokens[-1], self._splitter.phase
        is_end = token in self._inner.eos_token_ids
        if self._reading.scores_prompt or not is_end:  # a scorer counts places from the end
            self._note(token, self._logits)
        self._deltas.append(delta := Delta(token_ids=[token], logprobs=self._logprobs))
        self._logprobs = []
        self._written.append(token)
        if is_end:
            if self._check:  # here, since an error in `take` would end the whole batch
                self._finish()
                self._check_calls()
                if not self._calls.calls:
                    self._check.answer("".join(self._said))
            return None
        if token in self._markers:
            self._add_text(self._detokenizer.finish() + self._markers[token])
        elif token not in self._tokenizer.controls:
            self._add_text(self._detokenizer.add([token]))
        elif phase != "thinking":
            self._add_answer(self._stops.add_control(self._tokenizer.controls[token]))
        delta.reasoning_tokens = int("thinking" in (phase, self._splitter.phase))
        if self._steering:
            self._steering.advance(token, self._splitter.phase)
        self._check_calls()
        if self._stops.is_reached or self._calls.is_done or self._splitter.is_over:
            return "stop"
        return self._inner.stop(tokens) if self._inner.stop else None

    def _check_calls(self) -> None:
        if self._check:
            for call in self._deltas[-1].tool_calls:
                self._check.call(call)

    def _remember(self) -> None:
        """A turn goes back as it was written only if the client has got all that it says."""
        tokens, remember = self._written, self._reading.remember
        end = tokens[-1] if tokens[-1] in self._inner.eos_token_ids else None
        tokens = tokens if end is None else tokens[:-1]
        hidden = (self._tokenizer.controls.keys() - self._markers).intersection(tokens)
        has_more = self._stops.is_reached or self._calls.has_surplus or self._splitter.is_over
        if remember and not (hidden or has_more):
            reasoning, text = "".join(self._thought), "".join(self._said)
            remember(Written(tokens, end, reasoning, text, self._calls.calls))

    def _finish(self, is_cut: bool = False) -> None:
        if not self._is_finished:
            self._is_finished = True
            self._add_text(self._detokenizer.finish(), is_last=True, is_cut=is_cut)

    def _add_text(self, text: str, is_last: bool = False, is_cut: bool = False) -> None:
        thinking, answer = self._thoughts.add(*self._splitter.add(text, is_last), is_last, is_cut)
        self._deltas[-1].reasoning += thinking
        self._thought.append(thinking)
        self._add_answer(self._stops.add(answer, is_last), is_last, is_cut)

    def _add_answer(self, answer: str, is_last: bool = False, is_cut: bool = False) -> None:
        delta = self._deltas[-1]
        if self._reading.most_calls:
            answer, pieces, calls = self._calls.add(answer, is_last, is_cut)
            delta.call_pieces += pieces
            delta.tool_calls += calls
        delta.text += answer
        self._said.append(answer)


def _logprob(logits: Floats, token: int, count: int) -> Logprob:
    """Goes by the model's own logits, before any penalty or filter."""
    values = np.maximum(log_softmax(logits), _LEAST_LOGPROB)
    best = np.argpartition(-values, count)[:count]
    top = [(int(n), float(values[n])) for n in best[np.argsort(-values[best], kind="stable")]]
    return Logprob(token, float(values[token]), top)
