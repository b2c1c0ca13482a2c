"""Runs requests, and prints their answers."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from intel_spec.backends.engine import Engine
from intel_spec.decoding.generation import Generation, Task
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.stats import Stats
from intel_spec.progress import say
from intel_spec.text.detokenizer import Detokenizer
from intel_spec.text.pieces import Pieces
from intel_spec.text.tokenizer import turn_ends

_COLOURS = {"model": "\x1b[32m", "lookup": "\x1b[34m", "both": "\x1b[36m"}
_PLAIN = "\x1b[0m"
LEGEND = "{model}draft model{0}, {lookup}lookup{0}, {both}both{0}, target".format(
    _PLAIN, **_COLOURS
)
_AT_ONCE = 8


class Answer:
    def __init__(self, loop: Loop, request: Task, tokenizer: Any) -> None:
        self.generation: Generation = loop.add(request)
        self.text = ""
        self._loop = loop
        self._detokenizer = Detokenizer(Pieces(tokenizer), request.prompt)
        self._read = 0

    def complete(self, echo: bool = False, colours: bool = False) -> None:
        """After a Ctrl-C, it holds the answer so far."""
        generation = self.generation
        try:
            while generation in self._loop.active:
                self._loop.step()
                self._catch_up(echo, colours)
        finally:
            self._loop.cancel(generation)
            self._catch_up(echo, colours)
            self._write(self._detokenizer.finish(), echo, None)
            if echo and self._read:
                print(flush=True)
        if generation.error:
            raise generation.error
        if generation.is_cut_by_context:
            length = len(generation.tokens)
            say(f"The answer stops at the context's end, {length} tokens.")

    def to_json(self) -> str:
        generation = self.generation
        answer = {
            "text": self.text,
            "token_ids": generation.new_tokens,
            "finish_reason": generation.finish_reason,
            "stats": generation.stats.to_dict(),
        }
        return json.dumps(answer, ensure_ascii=False)

    def _catch_up(self, echo: bool, colours: bool) -> None:
        tokens, sources = self.generation.new_tokens, self.generation.origins
        for token, source in zip(tokens[self._read :], sources[self._read :], strict=False):
            self._read += 1
            colour = _COLOURS[source] if colours and source else None
            self._write(self._detokenizer.add([token]), echo, colour)

    def _write(self, text: str, echo: bool, colour: str | None) -> None:
        self.text += text
        if echo and text:
            print(colour + text + _PLAIN if colour else text, end="", flush=True)


def answer_all(loop: Loop, requests: Iterable[Task], tokenizer: Any) -> Iterator[Answer]:
    """In order, with several running at once."""
    running: deque[Answer] = deque()
    for request in requests:
        running.append(Answer(loop, request, tokenizer))
        if len(running) == _AT_ONCE:
            running[0].complete()
            yield running.popleft()
    for answer in running:
        answer.complete()
        yield answer


def as_chat(request: Task, tokenizer: Any) -> Task:
    return replace(request, eos_token_ids=request.eos_token_ids | turn_ends(tokenizer))


def describe(engine: Engine) -> str:
    """Loading has already given the reason for stock kernels on a CPU."""
    is_explained = (engine.backend, engine.device, engine.kernels) == ("openvino", "cpu", "stock")
    return "stock kernels on cpu" if is_explained else str(engine)


def summary(stats: Stats) -> str:
    speed = (
        f"{stats.new_tokens} tokens at {stats.tokens_per_second:.1f} tokens/s, "
        f"the first after {stats.first_token_seconds:.2f} s"
    )
    if not stats.drafted_tokens:
        return f"{speed}; nothing drafted"
    return (
        f"{speed}; accepted {stats.accepted_tokens} of {stats.drafted_tokens} drafted "
        f"({stats.acceptance:.0%}), {stats.new_tokens / stats.target_passes:.1f} tokens a pass"
    )
