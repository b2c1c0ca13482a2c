"""The way back to one client, which may stop reading or be cut off."""

import asyncio
import contextlib
import json
from typing import Any

from starlette.types import Message, Send

from intel_spec.serving.transport.errors import ApiError
from intel_spec.serving.transport.options import MAX_STALL_SECONDS

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
STREAM_END, STREAM_COMMENT = "data: [DONE]\n\n", ": waiting\n\n"
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class StalledError(Exception):
    """An error for a client that has stopped reading its response."""


def stream_part(text: str, is_last: bool = False) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}


def event(data: Any) -> str:
    return f"data: {json.dumps(data)}\n\n"


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\n{event({'type': name, **fields})}"


class Outlet:
    """Stands in for ASGI's `send`."""

    def __init__(self, send: Send, path: str) -> None:
        self.status: int | None = None
        self._send, self._path, self._is_stream = send, path, False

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
                response = error.response(self._path, _ERROR_HEADERS.get(error.status))
                start = {"status": error.status, "headers": response.raw_headers}
                await self({"type": "http.response.start", **start})
                await self({"type": "http.response.body", "body": response.body})
            elif self._is_stream:
                await self(stream_part(self._last_event(error.body(self._path)), is_last=True))

    def _last_event(self, body: dict[str, Any]) -> str:
        if self._path.endswith("completions"):
            return event(body) + STREAM_END
        details = {name: value for name, value in body["error"].items() if name != "type"}
        return named_event("error", **details, error=body["error"])
