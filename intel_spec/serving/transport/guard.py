"""What a request must pass before any work is done for it."""

import asyncio
import hmac
import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from intel_spec.serving.transport.errors import ApiError, as_api_error
from intel_spec.serving.transport.hosts import check_host
from intel_spec.serving.transport.metrics import FAILURE, Metrics, log_request
from intel_spec.serving.transport.options import (
    MAX_AUDIO_BYTES,
    MAX_IMAGE_JSON_BYTES,
    MAX_JSON_BYTES,
    MAX_UPLOAD_SECONDS,
    ServerOptions,
)
from intel_spec.serving.transport.outlet import Outlet, StalledError

logger = logging.getLogger(__name__)

_OPEN_PATHS = ("/health", "/ready")
_POLLED_PATHS = (*_OPEN_PATHS, "/metrics")
_CLIENT_LEFT = 499


class Admission:
    """The count of requests in progress, which says when the server is full."""

    def __init__(self, options: ServerOptions) -> None:
        self.requests = 0
        self._most = options.max_batch + options.max_queue

    @property
    def is_full(self) -> bool:
        return self.requests >= self._most


class Guard:
    """The middleware that checks each request's host, key and size, and the server's load."""

    def __init__(
        self,
        app: ASGIApp,
        options: ServerOptions,
        admission: Admission,
        metrics: Metrics,
        sees: bool,
        public_files: frozenset[str],
    ) -> None:
        """`public_files` are the paths that may be read without the key."""
        self._public_files = public_files
        self._most_json = MAX_IMAGE_JSON_BYTES if sees else MAX_JSON_BYTES
        self._app, self._key, self._options = app, options.api_key, options
        self._admission, self._metrics = admission, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        outlet, started = Outlet(send, scope["path"]), time.perf_counter()
        is_work = scope["method"] == "POST" and scope["path"] not in _OPEN_PATHS
        is_public = scope["method"] in ("GET", "HEAD") and scope["path"] in self._public_files
        try:
            check_host(Headers(scope=scope), self._options)
            if not (is_public or scope["path"] in _OPEN_PATHS):
                self._check_key(Headers(scope=scope))
            await (self._admit if is_work else self._app)(scope, receive, outlet)
        except StalledError as error:
            logger.warning("%s", error)
        except asyncio.CancelledError:  # the server has waited for as long as it drains
            await outlet.end_with(ApiError(503, "The server is stopping. Send the request again."))
        except Exception as error:
            scope[FAILURE] = as_api_error(error)
            await outlet.end_with(scope[FAILURE])
        finally:
            if is_work:
                self._metrics.requests.labels(outlet.status or _CLIENT_LEFT).inc()
            if scope["path"] not in _POLLED_PATHS:
                log_request(scope, outlet.status or _CLIENT_LEFT, time.perf_counter() - started)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if self._key and not any(
            hmac.compare_digest(each.encode("latin-1"), self._key.encode()) for each in keys
        ):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._admission.is_full:
            raise ApiError(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")
        self._admission.requests += 1
        try:
            with self._metrics.request_seconds.time():
                unread = [await _read_body(scope, receive, self._most_json)]

                async def replay() -> Message:
                    return unread.pop() if unread else await receive()

                if unread[0]["type"] == "http.request":
                    await self._app(scope, replay, send)
        finally:
            self._admission.requests -= 1


async def _read_body(scope: Scope, receive: Receive, most_json: int) -> Message:
    """All of it as one message, or the client's leaving."""
    most = MAX_AUDIO_BYTES if scope["path"].startswith("/v1/audio/") else most_json
    too_large = f"The body is over the limit of {most >> 20} MiB. Send less."
    declared, body = Headers(scope=scope).get("content-length", "0"), bytearray()
    if len(declared) > 12 or (declared.isdecimal() and int(declared) > most):
        raise ApiError(413, too_large)
    try:
        async with asyncio.timeout(MAX_UPLOAD_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > most:
                    raise ApiError(413, too_large)
                if not message.get("more_body"):
                    return {"type": "http.request", "body": bytes(body)}
    except TimeoutError:
        raise ApiError(408, f"The body took over {MAX_UPLOAD_SECONDS} s. Send it faster.") from None
    return message
