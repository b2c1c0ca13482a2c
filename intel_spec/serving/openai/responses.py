"""Responses that do their work while they watch for the client to leave."""

import abc
import asyncio
from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from intel_spec.serving.choice import Choice, Delta
from intel_spec.serving.openai.formats import CompletionFormat, usage_of
from intel_spec.serving.openai.protocol import TextRequest
from intel_spec.serving.outlet import STREAM_END, STREAM_HEADERS, stream_event
from intel_spec.serving.scheduler import Job, Scheduler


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
        self, scheduler: Scheduler, choices: list[Choice], body: TextRequest, form: CompletionFormat
    ) -> None:
        super().__init__()
        self._scheduler, self._request, self._form = scheduler, body, form
        self._events: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        events, post = self._events, asyncio.get_running_loop().call_soon_threadsafe
        self._job = Job(choices, lambda event: post(events.put_nowait, event))

    def abandon(self) -> None:
        self._job.is_cancelled = True

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scheduler.submit(self._job)
        if self._request.stream:
            return await self._stream(send)
        totals = [Delta(index) for index in range(len(self._job.choices))]
        async for delta in self._deltas():
            totals[delta.index].extend(delta)
        usage = usage_of(self._job.choices, self._request.n)
        return await JSONResponse(self._form.whole(totals, usage))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        async for delta in self._deltas():
            await send(stream_event(self._form.chunk([delta])))
        if (options := self._request.stream_options) and options.include_usage:
            usage = usage_of(self._job.choices, self._request.n)
            await send(stream_event(self._form.chunk([]) | {"usage": usage}))
        await send(STREAM_END)

    async def _deltas(self) -> AsyncIterator[Delta]:
        unfinished = len(self._job.choices)
        while unfinished:
            event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            unfinished -= bool(event.finish_reason)
            yield event
