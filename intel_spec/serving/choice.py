"""One answer to a request: its scores before each token, and its text after it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.generation import FinishReason, Task
from intel_spec.decoding.runner import Floats
from intel_spec.decoding.stats import Stats
from intel_spec.serving.grammar import Constraint
from intel_spec.serving.openai.protocol import TextRequest
from intel_spec.text.detokenizer import Detokenizer
from intel_spec.text.pieces import Pieces
from intel_spec.text.reply import (
    CALL,
    END_CALL,
    END_THINK,
    THINK,
    Phase,
    Reasoning,
    Stops,
    ToolCall,
    ToolCalls,
)

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Logprob:
    token: int
    value: float
    top: list[tuple[int, float]]


@dataclass
class Delta:
    """What a choice has gained."""

    index: int
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None

    def __bool__(self) -> bool:
        return any((self.content, self.reasoning, self.calls, self.logprobs, self.finish_reason))

    def extend(self, later: "Delta") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


@dataclass(frozen=True)
class Reading:
    """How the choices of a request are read."""

    phase: Phase = "answer"
    most_calls: float = 0  # 0 leaves any tag as content
    must_call: bool = False
    top_logprobs: int | None = None
    constraint: Constraint | None = None
    continues_prompt: bool = False  # whether its first space depends on the prompt


class Alphabet:
    """What every answer needs of the tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.pieces, added = Pieces(tokenizer), tokenizer.get_added_vocab()
        # Some models count these among the control tokens, which are never shown.
        self.tags = {added[tag]: tag for tag in (THINK, END_THINK, CALL, END_CALL) if tag in added}
        self.think: int | None = added.get(THINK)


class Choice:
    def __init__(
        self, index: int, request: Task, body: TextRequest, reading: Reading, alphabet: Alphabet
    ) -> None:
        self.reasoning_tokens = 0
        self.stats = Stats()
        self._body, self._reading, self._inner = body, reading, request
        self._delta, self._calls = Delta(index), 0
        before = request.prompt if reading.continues_prompt else ()
        self._detokenizer = Detokenizer(alphabet.pieces, before)
        self._tags, self._think, self._pieces = alphabet.tags, alphabet.think, alphabet.pieces
        self._reasoning, self._tools = Reasoning(reading.phase), ToolCalls(reading.must_call)
        self._stops = Stops([body.stop] if isinstance(body.stop, str) else body.stop or [])
        self._constraint = reading.constraint and reading.constraint.copy()
        self._counts: Counter[int] = Counter()
        self._logits: Floats | None = None

    def request(self) -> Task:
        """It is not kept, since the cycle would hold each finished answer until a collection."""
        body = self._body
        adjusts = body.logit_bias or body.frequency_penalty or body.presence_penalty
        reads = adjusts or self._constraint or self._reading.top_logprobs is not None
        processor = self._score if reads else self._inner.processor
        return replace(self._inner, processor=processor, stop=self._read, guide=self._guide)

    def start_with(self, text: str) -> None:
        self._delta.content = text

    def take_delta(self, reason: FinishReason | None) -> Delta:
        if reason:
            self._add_text(self._detokenizer.finish(), is_last=True)
            self._delta.finish_reason = "tool_calls" if self._calls and reason == "stop" else reason
        delta, self._delta = self._delta, Delta(self._delta.index)
        return delta

    def _guide(self, guesses: list[int]) -> NDArray[np.bool_] | None:
        if self._constraint and self._reasoning.phase == "answer":
            return self._constraint.allowed_after(guesses)
        return None

    def _score(self, tokens: Sequence[int], logits: Floats) -> Floats:
        body, scores = self._body, logits.copy()
        self._logits = logits
        scores[list(body.logit_bias)] += list(body.logit_bias.values())
        counts = np.array(list(self._counts.values()))
        scores[list(self._counts)] -= body.frequency_penalty * counts + body.presence_penalty
        if self._constraint and self._reasoning.phase == "thinking":
            scores[list(self._inner.eos_token_ids)] = -np.inf  # the answer is still to come
        elif self._constraint:
            scores, free = np.where(self._constraint.allowed(), scores, -np.inf), scores
            if self._reasoning.phase == "unknown" and self._think is not None:
                scores[self._think] = free[self._think]
        return self._inner.processor(tokens, scores) if self._inner.processor else scores

    def _read(self, tokens: Sequence[int]) -> FinishReason | None:
        token, phase = tokens[-1], self._reasoning.phase
        if token in self._inner.eos_token_ids:
            return None
        if token in self._body.stop_token_ids:
            return "stop"
        self._counts[token] += 1
        if self._reading.top_logprobs is not None and self._logits is not None:
            self._delta.logprobs.append(_logprob(self._logits, token, self._reading.top_logprobs))
        if token in self._tags:
            self._add_text(self._detokenizer.finish() + self._tags[token])
        elif token not in self._pieces.controls:
            self._add_text(self._detokenizer.add([token]))
        elif phase != "thinking":
            self._add_answer(self._stops.add_control(self._pieces(token).decode()))
        if "thinking" in (phase, self._reasoning.phase):
            self.reasoning_tokens += 1
        elif self._constraint:
            self._constraint.advance(token)
        if self._stops.is_reached or self._calls >= self._reading.most_calls > 0:
            return "stop"
        return self._inner.stop(tokens) if self._inner.stop else None

    def _add_text(self, text: str, is_last: bool = False) -> None:
        thinking, answer = self._reasoning.add(text, is_last)
        self._delta.reasoning += thinking
        self._add_answer(self._stops.add(answer, is_last), is_last)

    def _add_answer(self, answer: str, is_last: bool = False) -> None:
        if self._reading.most_calls:
            answer, calls = self._tools.add(answer, is_last)
            calls = calls[: int(min(len(calls), self._reading.most_calls - self._calls))]
            self._delta.calls += calls
            self._calls += len(calls)
        self._delta.content += answer


def _logprob(logits: Floats, token: int, count: int) -> Logprob:
    """By the model's own logits, before any penalty or filter."""
    shifted = logits - logits.max()
    values = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LEAST_LOGPROB)
    best = np.argpartition(-values, count)[:count]
    top = [(int(n), float(values[n])) for n in best[np.argsort(-values[best], kind="stable")]]
    return Logprob(token, float(values[token]), top)
