"""Errors in the shape that each route's clients expect."""

import logging
import re
from typing import Any

from starlette.responses import JSONResponse

from intel_spec.errors import ContextError, ModelError, UsageError
from intel_spec.serving.transport.notices import mention
from intel_spec.serving.transport.options import ServerOptions

logger = logging.getLogger(__name__)

_HOSTED_MODELS = re.compile(r"claude-|codex-|gpt-\d")  # which agents ask for by themselves
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_KINDS = _KINDS | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    """An error that reaches the client with an HTTP status."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._param, self.code = status, param, code

    def body(self, path: str) -> dict[str, Any]:
        message = str(self).encode(errors="replace").decode()[:1000]
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": message}}
        kind = _KINDS.get(self.status, "invalid_request_error")
        return {
            "error": {"message": message, "type": kind, "param": self._param, "code": self.code}
        }

    def response(self, path: str, headers: dict[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.body(path), self.status, headers)


def as_api_error(error: Exception) -> ApiError:
    """What is not the client's mistake goes to the log, and not to the client."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextError):
        return ApiError(400, f"{_overflow(error)}{error}", error.option, "context_length_exceeded")
    if isinstance(error, UsageError):
        return ApiError(400, str(error), error.option)
    if isinstance(error, ModelError):
        logger.error("%s", error)
        return ApiError(500, str(error))
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log says why.")


def _overflow(error: ContextError) -> str:
    """Agents compact a conversation on these words of Anthropic's, and by these numbers."""
    if error.option not in ("prompt", "messages"):
        return ""
    sizes = ": {} tokens > {} maximum".format(*error.sizes) if error.sizes else ""
    return f"prompt is too long{sizes}. "


def check_model(name: str | None, options: ServerOptions) -> None:
    """A name is only ever compared. It is never a path to open."""
    if name is None or name in options.names:
        return
    if not _HOSTED_MODELS.match(name):
        message = f"This server has only the model {options.names[0]!r}. Ask for that."
        raise ApiError(404, message, "model", "model_not_found")
    mention(f"{options.names[0]} answers in place of these models", [name])
