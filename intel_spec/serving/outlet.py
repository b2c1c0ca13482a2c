"""The way back to one client, which may stop reading or be cut off."""

import asyncio
import contextlib
import json
from typing import Any

from starlette.types import Message, Send

from intel_spec.serving.errors import ApiError
from intel_spec.serving.options import MAX_STALL_SECONDS

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
STREAM_END = {"type": "http.response.body", "body": b"data: [DONE]\n\n"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class StalledError(Exception):
    pass


def stream_event(data: Any) -> Message:
    body = f"data: {json.dumps(data)}\n\n".encode()
    return {"type": "http.response.body", "body": body, "more_body": True}


class Outlet:
    """Stands in for ASGI's `send`."""

    def __init__(self, send: Send) -> None:
        self.status: int | None = None
        self._send, self._is_stream = send, False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._is_stream = STREAM_HEADERS[0] in message.get("headers", ())
        try:
            async with asyncio.timeout(MAX_STALL_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise StalledError(
                f"A client has read nothing for {MAX_STALL_SECONDS} s, and is dropped."
            ) from None

    async def end_with(self, error: ApiError) -> None:
        """Sends the error as the response, or as the last event of a stream that has begun."""
        with contextlib.suppress(StalledError, asyncio.CancelledError):
            if self.status is None:
                response = error.response(_ERROR_HEADERS.get(error.status))
                start = {"status": error.status, "headers": response.raw_headers}
                await self({"type": "http.response.start", **start})
                await self({"type": "http.response.body", "body": response.body})
            elif self._is_stream:
                await self(stream_event(error.body()))
                await self(STREAM_END)
