"""Responses that do their work while they watch for the client to leave."""

import abc
import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from intel_spec.runtime.answer import Answer, Delta
from intel_spec.runtime.scheduler import Ticket
from intel_spec.serving.openai.formats import CompletionFormat, usage_of
from intel_spec.serving.openai.planner import Choice
from intel_spec.serving.openai.protocol import TextRequest
from intel_spec.serving.outlet import STREAM_END, STREAM_HEADERS, stream_event
from intel_spec.serving.pump import Pump


class WatchfulResponse(Response, abc.ABC):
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
    def __init__(
        self, pump: Pump, choices: list[Choice], body: TextRequest, form: CompletionFormat
    ) -> None:
        super().__init__()
        self._pump, self._choices, self._request, self._form = pump, choices, body, form
        self._events: asyncio.Queue[tuple[int, list[Delta] | Exception]] = asyncio.Queue()
        self._answers = [Answer() for _ in choices]
        self._tickets: list[Ticket] = []

    def abandon(self) -> None:
        while self._tickets:
            self._tickets.pop().is_cancelled = True

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        post = functools.partial(_post, asyncio.get_running_loop(), self._events)
        for index, choice in enumerate(self._choices):
            self._tickets.append(self._pump.submit(choice.request, functools.partial(post, index)))
        if self._request.stream:
            return await self._stream(send)
        async for _ in self._gains():
            pass
        whole = self._form.whole(self._answers, usage_of(self._answers, self._request.n))
        return await JSONResponse(whole)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        async for index, gain in self._gains():
            if (
                gain.text
                or gain.reasoning
                or gain.tool_calls
                or gain.logprobs
                or gain.finish_reason
            ):
                await send(stream_event(self._form.chunk({index: gain})))
        if (options := self._request.stream_options) and options.include_usage:
            usage = usage_of(self._answers, self._request.n)
            await send(stream_event(self._form.chunk({}) | {"usage": usage}))
        await send(STREAM_END)

    async def _gains(self) -> AsyncIterator[tuple[int, Answer]]:
        """Yields what each round has added to a choice."""
        while not all(answer.finish_reason for answer in self._answers):
            index, deltas = await self._events.get()
            if isinstance(deltas, Exception):
                raise deltas
            gain = Answer("" if self._answers[index].token_ids else self._choices[index].echo)
            for delta in deltas:
                gain.extend(delta)
            self._answers[index].extend(gain)
            yield index, gain


def _post(loop: asyncio.AbstractEventLoop, events: asyncio.Queue[Any], *event: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, so no one is listening
        loop.call_soon_threadsafe(events.put_nowait, event)
