"""Responses that do their work while they watch for the client to leave."""

import abc
import asyncio
import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from intel_spec.runtime.answer import Answer, Delta
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.scheduler import Ticket
from intel_spec.serving.answers.pump import Pump
from intel_spec.serving.transport.errors import ApiError
from intel_spec.serving.transport.metrics import ANSWERS, FAILURE
from intel_spec.serving.transport.options import KEEP_ALIVE_SECONDS
from intel_spec.serving.transport.outlet import STREAM_HEADERS, stream_part

Json = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """One of the answers that an HTTP request asks for."""

    request: Request
    echo: str = ""  # what its text starts with
    is_silent: bool = False  # whether the one token that a pass must give is unwanted


class Format(Protocol):
    """Says one request's answers in a wire protocol. A stream is made of its texts."""

    def opening(self) -> Iterable[str]: ...

    def keep_alive(self) -> str: ...

    def progress(self, index: int, deltas: Sequence[Delta]) -> Iterable[str]:
        """It sees every round of every choice, whether or not the request is for a stream."""

    def closing(self, answers: Sequence[Answer]) -> Iterable[str]: ...

    def whole(self, answers: Sequence[Answer]) -> Json: ...


class WatchfulResponse(Response, abc.ABC):
    """A response whose work stops when its client hangs up."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = asyncio.create_task(self.respond(scope, receive, send))
        watch = asyncio.create_task(hang_up())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            watch.cancel()
            self.abandon()
        if work.done() and not work.cancelled():
            work.result()

    @abc.abstractmethod
    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Does the work, and sends its result."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """Stops whatever work is left."""


class TextResponse(WatchfulResponse):
    """A language model's response, which sends its choices whole or as a stream."""

    def __init__(self, pump: Pump, choices: list[Choice], form: Format, streams: bool) -> None:
        super().__init__()
        self._pump, self._choices, self._form, self._streams = pump, choices, form, streams
        self._events: asyncio.Queue[tuple[int, list[Delta] | Exception]] = asyncio.Queue()
        self._answers = [Answer() for _ in choices]
        self._tickets: list[Ticket] = []
        unenforced = grammar.unenforced if (grammar := choices[0].request.grammar) else ()
        self._notes = {"intel-spec-unenforced": ", ".join(unenforced)} if unenforced else {}

    def abandon(self) -> None:
        while self._tickets:
            self._tickets.pop().is_cancelled = True

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[ANSWERS] = self._answers
        post = functools.partial(_post, asyncio.get_running_loop(), self._events)
        for index, choice in enumerate(self._choices):
            self._tickets.append(self._pump.submit(choice.request, functools.partial(post, index)))
        if self._streams:
            return await self._stream(send)
        while self._is_running():
            self._take(*await self._events.get())
        whole = self._form.whole(self._answers)
        return await JSONResponse(whole, headers=self._notes)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        notes = ((name.encode(), value.encode()) for name, value in self._notes.items())
        headers = [*STREAM_HEADERS, *notes]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        text, clock = "".join(self._form.opening()), asyncio.get_running_loop().time
        due = clock() + KEEP_ALIVE_SECONDS
        while self._is_running():
            if text:
                await send(stream_part(text))
                due = clock() + KEEP_ALIVE_SECONDS
            try:
                async with asyncio.timeout_at(due):
                    event = await self._events.get()
            except TimeoutError:
                text = self._form.keep_alive()
            else:
                text = self._take(*event)
        await send(stream_part(text + "".join(self._form.closing(self._answers)), is_last=True))

    def _is_running(self) -> bool:
        return not all(answer.finish_reason for answer in self._answers)

    def _take(self, index: int, deltas: list[Delta] | Exception) -> str:
        if isinstance(deltas, Exception):
            raise deltas
        answer, choice = self._answers[index], self._choices[index]
        if deltas and not answer.token_ids:
            first = _without_token(deltas[0]) if choice.is_silent else deltas[0]
            deltas = [replace(first, text=choice.echo + first.text), *deltas[1:]]
        for delta in deltas:
            answer.extend(delta)
        return "".join(self._form.progress(index, deltas))


class FailedStream(Response):
    """A stream whose events say why there is no answer."""

    def __init__(self, events: Iterable[str], failure: ApiError) -> None:
        super().__init__("".join(events), media_type="text/event-stream")
        self._failure = failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[FAILURE] = self._failure
        await super().__call__(scope, receive, send)


def _without_token(delta: Delta) -> Delta:
    stats = replace(delta.stats, new_tokens=0)
    return Delta(finish_reason="length", stats=stats, logprobs=delta.logprobs[:-1])


def _post(loop: asyncio.AbstractEventLoop, events: asyncio.Queue[Any], *event: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, so no one is listening
        loop.call_soon_threadsafe(events.put_nowait, event)
