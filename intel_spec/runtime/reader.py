"""Follows one answer token by token: its grammar before each, and its text after it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.generation import FinishReason, Generation, Task
from intel_spec.decoding.runner import Floats
from intel_spec.runtime.answer import Delta, Logprob
from intel_spec.runtime.request.request import Request
from intel_spec.text.detokenizer import Detokenizer
from intel_spec.text.reply import CALL, END_CALL, END_THINK, THINK, Reasoning, Stops, ToolCalls
from intel_spec.text.tokenizer import Tokenizer
from intel_spec.values import as_list

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_TAGS = THINK, END_THINK, CALL, END_CALL  # some models count these among their control tokens


class Reader:
    def __init__(self, request: Request, task: Task, tokenizer: Tokenizer) -> None:
        self._reading, self._inner, self._tokenizer = request.reading, task, tokenizer
        before = request.prompt if request.reading.continues_prompt else ()
        self._detokenizer = Detokenizer(tokenizer, before)
        self._tags = {tokenizer.added[tag]: tag for tag in _TAGS if tag in tokenizer.added}
        self._reasoning = Reasoning(request.reading.phase)
        self._stops = Stops(as_list(request.stopping.stop_strings))
        self._tools, self._calls = ToolCalls(request.reading.must_call), 0
        self._grammar = request.grammar and request.grammar.copy()
        self._logits: Floats | None = None
        self._deltas: list[Delta] = []
        self._taken = 0

    def task(self) -> Task:
        """It is not kept, since the cycle would hold each finished answer until a collection."""
        reads = self._grammar or self._reading.logprobs is not None
        processor = self._score if reads else self._inner.processor
        guide = self._guide if self._grammar else None
        return replace(self._inner, processor=processor, stop=self._read, guide=guide)

    def take(self, generation: Generation) -> list[Delta]:
        """Returns what is new since the last call."""
        if reason := generation.finish_reason:
            self._deltas = self._deltas or [Delta()]
            self._add_text(self._detokenizer.finish(), is_last=True)
            is_call = self._calls and reason == "stop"
            self._deltas[-1].finish_reason = "tool_calls" if is_call else reason
        deltas, self._deltas = self._deltas, []
        for delta, origin in zip(deltas, generation.origins[self._taken :], strict=False):
            delta.origin = origin
        for delta in deltas:
            delta.stats = generation.stats
        self._taken += len(deltas)
        return deltas

    def _guide(self, guesses: list[int]) -> NDArray[np.bool_] | None:
        if self._grammar and self._reasoning.phase == "answer":
            return self._grammar.allowed_after(guesses)
        return None

    def _score(self, tokens: Sequence[int], logits: Floats) -> Floats:
        self._logits, phase = logits, self._reasoning.phase
        scores = self._inner.processor(tokens, logits) if self._inner.processor else logits
        if not self._grammar:
            return scores
        if phase == "thinking":  # the answer is still to come
            allowed = ~np.isin(np.arange(len(scores)), list(self._inner.eos_token_ids))
        else:
            allowed = self._grammar.allowed()
        if phase == "unknown" and THINK in self._tokenizer.added:
            allowed[self._tokenizer.added[THINK]] = True
        return np.where(allowed, scores, -np.inf)

    def _read(self, tokens: Sequence[int]) -> FinishReason | None:
        token, phase = tokens[-1], self._reasoning.phase
        self._deltas.append(delta := Delta(token_ids=[token]))
        if token in self._inner.eos_token_ids:
            return None
        if self._reading.logprobs is not None and self._logits is not None:
            delta.logprobs.append(_logprob(self._logits, token, self._reading.logprobs))
        if token in self._tags:
            self._add_text(self._detokenizer.finish() + self._tags[token])
        elif token not in self._tokenizer.controls:
            self._add_text(self._detokenizer.add([token]))
        elif phase != "thinking":
            self._add_answer(self._stops.add_control(self._tokenizer.controls[token]))
        if "thinking" in (phase, self._reasoning.phase):
            delta.reasoning_tokens = 1
        elif self._grammar:
            self._grammar.advance(token)
        if self._stops.is_reached or self._calls >= self._reading.most_calls > 0:
            return "stop"
        return self._inner.stop(tokens) if self._inner.stop else None

    def _add_text(self, text: str, is_last: bool = False) -> None:
        thinking, answer = self._reasoning.add(text, is_last)
        self._deltas[-1].reasoning += thinking
        self._add_answer(self._stops.add(answer, is_last), is_last)

    def _add_answer(self, answer: str, is_last: bool = False) -> None:
        if self._reading.most_calls:
            answer, calls = self._tools.add(answer, is_last)
            calls = calls[: int(min(len(calls), self._reading.most_calls - self._calls))]
            self._deltas[-1].tool_calls += calls
            self._calls += len(calls)
        self._deltas[-1].text += answer


def _logprob(logits: Floats, token: int, count: int) -> Logprob:
    """Goes by the model's own logits, before any penalty or filter."""
    shifted = logits - logits.max()
    values = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LEAST_LOGPROB)
    best = np.argpartition(-values, count)[:count]
    top = [(int(n), float(values[n])) for n in best[np.argsort(-values[best], kind="stable")]]
    return Logprob(token, float(values[token]), top)
