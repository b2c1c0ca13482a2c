"""Prints answers, and what they cost."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from intel_spec.decoding.stats import Stats
from intel_spec.decoding.verification import FREE_ORIGINS
from intel_spec.engines.base.engine import Engine
from intel_spec.progress import say
from intel_spec.runtime.answer import Answer
from intel_spec.runtime.request.builder import Prompt
from intel_spec.runtime.request.request import Reading, Request
from intel_spec.runtime.session import Session
from intel_spec.runtime.stream import Stream

_COLOURS = {"model": "\x1b[32m", "both": "\x1b[36m", **dict.fromkeys(FREE_ORIGINS, "\x1b[34m")}
_PLAIN = "\x1b[0m"
LEGEND = "{model}draft model{0}, {lookup}lookup{0}, {both}both{0}, target".format(
    _PLAIN, **_COLOURS
)


def verbatim(session: Session, prompt: Prompt, options: Mapping[str, Any]) -> Request:
    """Makes a request whose text is all that the model writes, with its thinking."""
    return replace(session.requests.build(prompt, options), reading=Reading())


def echo(stream: Stream, colours: bool = False) -> None:
    """After a Ctrl-C too, what it has printed is the stream's answer."""
    printed = 0
    try:
        for delta in stream:
            colour = _COLOURS[delta.origin] if colours and delta.origin and delta.text else ""
            printed += len(delta.text)
            print(colour + delta.text + (_PLAIN if colour else ""), end="", flush=True)
    finally:
        stream.close()
        if stream.answer.token_ids:
            print(stream.answer.text[printed:], flush=True)


def mention_limit(answer: Answer, most: int) -> None:
    if answer.finish_reason == "length" and len(answer.token_ids) >= most:
        say(f"The answer stops at the limit of {most} tokens. Raise --max-new-tokens for more.")


def as_json(answer: Answer, engine: Engine) -> str:
    entries = {name: getattr(answer, name) for name in ("text", "token_ids", "finish_reason")}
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
