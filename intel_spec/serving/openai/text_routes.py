"""/v1/chat/completions and /v1/completions."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from intel_spec.runtime.session import Session
from intel_spec.serving.bodies import JsonRoute
from intel_spec.serving.errors import check_model
from intel_spec.serving.metrics import Metrics
from intel_spec.serving.openai.formats import ChatFormat, CompletionFormat
from intel_spec.serving.openai.planner import Planner
from intel_spec.serving.openai.protocol import ChatRequest, CompletionRequest
from intel_spec.serving.openai.responses import TextResponse
from intel_spec.serving.options import Options
from intel_spec.serving.pump import Pump


class TextService:
    def __init__(
        self, session: Session, speculation: Mapping[str, Any], options: Options, metrics: Metrics
    ) -> None:
        self._planner, self._options = Planner(session, speculation), options
        self._pump = Pump(session, options.max_batch, metrics)
        self._planning = ThreadPoolExecutor(1, "planner")  # more would take the decoder's cores
        self.router = APIRouter(route_class=JsonRoute)
        self.router.post("/v1/chat/completions")(self.chat)
        self.router.post("/v1/completions")(self.complete)

    @property
    def is_alive(self) -> bool:
        return self._pump.is_alive

    def stop(self) -> None:
        self._planning.shutdown(cancel_futures=True)
        self._pump.stop()

    async def chat(self, body: ChatRequest) -> Response:
        check_model(body.model, self._options)
        choices = await asyncio.wrap_future(self._planning.submit(self._planner.chat, body))
        form = ChatFormat(self._options.names[0], self._planner.tokenizer, body.logprobs)
        return TextResponse(self._pump, choices, body, form)

    async def complete(self, body: CompletionRequest) -> Response:
        check_model(body.model, self._options)
        choices = await asyncio.wrap_future(self._planning.submit(self._planner.completion, body))
        has_logprobs = body.logprobs is not None
        form = CompletionFormat(self._options.names[0], self._planner.tokenizer, has_logprobs)
        return TextResponse(self._pump, choices, body, form)
