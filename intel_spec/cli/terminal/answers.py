"""Prints answers, and what they cost."""

import json
import os
import sys

from intel_spec.decoding.stats import Stats
from intel_spec.decoding.verification import FREE_ORIGINS
from intel_spec.engines.base.engine import Engine
from intel_spec.progress import say
from intel_spec.runtime.answer import Answer
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.stream import Stream

_COLOURS = {"model": "\x1b[32m", "both": "\x1b[36m", **dict.fromkeys(FREE_ORIGINS, "\x1b[34m")}
_PLAIN, _FAINT = "\x1b[0m", "\x1b[2m"
LEGEND = "{model}draft model{0}, {lookup}lookup{0}, {both}both{0}, target".format(
    _PLAIN, **_COLOURS
)


def echo(stream: Stream, colours: bool = False) -> None:
    """After a Ctrl-C too, what it has printed is the stream's answer."""
    printer = _Printer()
    try:
        for delta in stream:
            printer.catch_up(
                stream.answer, _COLOURS[delta.origin] if colours and delta.origin else ""
            )
    finally:
        stream.close()
        printer.catch_up(stream.answer)
        printer.end_reasoning()
        if stream.answer.token_ids:
            print(flush=True)


class _Printer:
    """Reasoning goes to standard error, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self._thought = self._said = 0  # the characters that are printed
        self._is_reasoning = False
        has_styles = sys.stderr and sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        self._faint = _FAINT if has_styles else ""

    def catch_up(self, answer: Answer, colour: str = "") -> None:
        if thought := answer.reasoning[self._thought :]:
            opening = "" if self._is_reasoning else "Thinking:\n"
            self._thought, self._is_reasoning = len(answer.reasoning), True
            say(_styled(opening + thought, self._faint + colour), end="")
        if said := answer.text[self._said :]:
            self.end_reasoning()
            self._said = len(answer.text)
            print(_styled(said, colour), end="", flush=True)

    def end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            say("\n" + _styled("End of thinking.", self._faint) + "\n")


def _styled(text: str, style: str) -> str:
    return style + text + _PLAIN if style else text


def mention_cut(answer: Answer, request: Request) -> None:
    if answer.finish_reason != "length":
        return
    count, context = len(answer.token_ids), request.limits.context
    room = context - len(request.prompt)
    what = "The reasoning" if answer.reasoning and not answer.text else "The answer"
    if count < room:
        say(f"{what} is cut at the limit of {count} tokens. Raise --max-new-tokens for more.")
    elif request.stopping.new_tokens(len(request.prompt), room) == room:  # or the stream has warned
        say(f"{what} is cut at the context's end, {context} tokens.")


def as_json(answer: Answer, engine: Engine) -> str:
    names = "text", "reasoning", "token_ids", "finish_reason"
    entries = {name: getattr(answer, name) for name in names}
    entries |= {"lossy": True} if engine.is_lossy else {}
    return json.dumps(entries | {"stats": answer.stats.to_dict()}, ensure_ascii=False)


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
