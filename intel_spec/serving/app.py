"""The FastAPI application around one model."""

import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, Protocol

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from intel_spec.runtime.session import Session
from intel_spec.serving.openai.protocol import Json
from intel_spec.serving.page.routes import PAGE_PATHS, page_router
from intel_spec.serving.text_routes import TextService
from intel_spec.serving.transport.bodies import explain_invalid
from intel_spec.serving.transport.errors import ApiError, as_api_error, check_model
from intel_spec.serving.transport.guard import Admission, Guard
from intel_spec.serving.transport.metrics import FAILURE, Metrics
from intel_spec.serving.transport.options import ServerOptions


class Service(Protocol):
    """The routes of one kind of model, with a sign of its health."""

    router: APIRouter

    @property
    def is_alive(self) -> bool: ...

    def stop(self) -> None: ...


def create_app(model: Any, options: ServerOptions, speculation: Mapping[str, Any]) -> FastAPI:
    """`model` is a Session or a Whisper model. `speculation` holds options for every request."""
    metrics, admission = Metrics(), Admission(options)
    service: Service
    if isinstance(model, Session):
        service = TextService(model, speculation, options, metrics)
    else:  # only speech needs torch
        from intel_spec.modeling.transcriber import Transcriber
        from intel_spec.serving.openai.speech_routes import SpeechService

        service = SpeechService(
            Transcriber(model, options.speaker_pipeline), speculation, options, metrics
        )

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.stop()

    # The pages of documentation would load scripts from other hosts.
    app = FastAPI(title="intel-spec", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.include_router(service.router)
    app.state.has_page = isinstance(model, Session)
    if app.state.has_page:
        app.include_router(page_router())
    card = {
        "id": options.names[0],
        "object": "model",
        "created": int(time.time()),
        "owned_by": "local",
    }
    if isinstance(model, Session):  # under the names that vLLM's and OpenRouter's clients read
        card |= dict.fromkeys(
            ["max_model_len", "context_length"], model.models.pair().limits.context
        )
        card |= {"lossy": True} if model.engine.is_lossy else {}

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        check_model(name, options)
        return card

    @app.get("/health")
    async def health() -> Json:
        if not service.is_alive:
            raise ApiError(503, "The decoding thread has ended. Restart the server.")
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Json:
        if admission.is_full:
            raise ApiError(503, "The queue is full. Try again shortly.")
        return await health()

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for kind in RequestValidationError, HTTPException:
        app.add_exception_handler(kind, _explain)
    sees = isinstance(model, Session) and model.models.folder.sees
    public_files = PAGE_PATHS if app.state.has_page else frozenset()
    app.add_middleware(Guard, options, admission, metrics, sees, public_files)
    if origins := options.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["intel-spec-unenforced", "X-Audio-Warnings"],
        )
    return app


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        cure = "/openapi.json describes what this model takes."
        return ApiError(error.status_code, f"{error.detail}. {cure}").response(
            request.scope["path"], dict(error.headers or {})
        )
    if isinstance(error, RequestValidationError):
        error = request.scope[FAILURE] = explain_invalid(error.errors())
    return as_api_error(error).response(request.scope["path"])
