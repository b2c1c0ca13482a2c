"""Reads JSON bodies off the event loop, and words the first mistake in one."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

from intel_spec.options import check_depth, too_deep
from intel_spec.serving.transport.errors import ApiError
from intel_spec.serving.transport.shapes import Shape, set_aside_unknown

Body = TypeVar("Body", bound=Shape)


class JsonRoute(APIRoute):
    """The route of an endpoint whose one parameter is `body`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        kind = get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            _check_type(request.headers.get("content-type", ""))
            body = await asyncio.to_thread(_parse, kind, await request.body())
            response: Response = await self.endpoint(body)
            return response

        return handle


def explain_invalid(errors: Sequence[Mapping[str, Any]]) -> ApiError:
    # Of a union's complaints, the deepest is about the form that was meant.
    worst = max(errors, key=lambda each: len(each["loc"]))
    parts = [str(part) for part in worst["loc"] if "[" not in str(part).removesuffix("[]")]
    name = ".".join(parts).removeprefix("body.").encode(errors="replace").decode()[:200]
    return ApiError(400, f"{name or 'The body'}: {worst['msg']}.", name or None)


def _check_type(content_type: str) -> None:
    """Any web page could send the other types to a local server, with no CORS check."""
    kind = content_type.partition(";")[0].strip().lower()
    if kind != "application/json" and not kind.endswith("+json"):
        raise ApiError(
            400,
            f"The body's Content-Type is {kind or 'missing'}. "
            "Send JSON, with the header `Content-Type: application/json`.",
        )


def _parse(kind: type[Shape], data: bytes) -> Shape:
    try:
        value = json.loads(data)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise too_deep("The body") from None
    except ValueError as error:
        reason = error if isinstance(error, json.JSONDecodeError) else "a broken text or number"
        raise ApiError(400, f"The body is not valid JSON ({reason}). Correct it.") from None
    check_depth(value, "The body")
    set_aside_unknown(body := validated(kind, value))
    return body


def validated(kind: type[Body], value: Any) -> Body:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise explain_invalid(error.errors(include_input=False)) from None
