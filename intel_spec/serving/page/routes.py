"""The page's files, each under a route of its own, so that no request's path reaches the disk."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter
from starlette.responses import Response

# On Windows, mimetypes may call a script plain text, which a browser then refuses to run.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # no string can become markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_FILES = {
    "/" + file.name.removesuffix("index.html"): file
    for file in (files("intel_spec.serving.page") / "static").iterdir()
    if PurePath(file.name).suffix in _TYPES
}
PAGE_PATHS = frozenset(_FILES)


def page_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, file in _FILES.items():
        endpoint = _sender_of(file.read_bytes(), _TYPES[PurePath(file.name).suffix])
        router.add_api_route(path, endpoint, methods=["GET", "HEAD"])
    return router


def _sender_of(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send
