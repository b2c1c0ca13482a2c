"""The routes of a language model."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from intel_spec.errors import ContextError
from intel_spec.runtime.session import Session
from intel_spec.serving.answers.delivery import Choice, FailedStream, TextResponse
from intel_spec.serving.answers.pump import Pump
from intel_spec.serving.anthropic import translation as anthropic
from intel_spec.serving.anthropic.format import MessageFormat
from intel_spec.serving.anthropic.protocol import CountRequest, MessagesRequest
from intel_spec.serving.openai.formats import ChatFormat, CompletionFormat
from intel_spec.serving.openai.planner import Planner
from intel_spec.serving.openai.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Json,
    TokenizeRequest,
)
from intel_spec.serving.openai.responses import translation as responses
from intel_spec.serving.openai.responses.format import ResponseFormat
from intel_spec.serving.openai.responses.protocol import Item, ResponsesRequest
from intel_spec.serving.openai.responses.store import ResponseStore
from intel_spec.serving.openai.responses.toolbox import Toolbox
from intel_spec.serving.openai.responses.truncation import plan_truncated
from intel_spec.serving.transport.bodies import JsonRoute
from intel_spec.serving.transport.errors import as_api_error, check_model
from intel_spec.serving.transport.metrics import Metrics
from intel_spec.serving.transport.options import ServerOptions

Plan = TypeVar("Plan")


class TextService:
    """The service of a language model, for the APIs of OpenAI and Anthropic."""

    def __init__(
        self,
        session: Session,
        speculation: Mapping[str, Any],
        options: ServerOptions,
        metrics: Metrics,
    ) -> None:
        self._planner = Planner(session, speculation, options.prompt_cache_key)
        self._options = options
        self._pump, self._store = Pump(session, options.max_batch, metrics), ResponseStore()
        self._planning = ThreadPoolExecutor(1, "planner")  # more would take the decoder's cores
        self._name, self.router = options.names[0], APIRouter()
        for path, endpoint in (
            ("/v1/chat/completions", self.chat),
            ("/v1/completions", self.complete),
            ("/v1/responses", self.respond),
            ("/v1/messages", self.message),
            ("/v1/messages/count_tokens", self.count_tokens),
            ("/tokenize", self.tokenize),
            ("/detokenize", self.detokenize),
        ):
            self.router.add_api_route(
                path, endpoint, methods=["POST"], route_class_override=JsonRoute
            )
        self.router.get("/v1/responses/{name}")(self.get_response)
        self.router.delete("/v1/responses/{name}")(self.delete_response)

    @property
    def is_alive(self) -> bool:
        return self._pump.is_alive

    def stop(self) -> None:
        self._planning.shutdown(cancel_futures=True)
        self._pump.stop()

    async def chat(self, body: ChatRequest) -> Response:
        choices = await self._plan(body.model, lambda: self._planner.chat(body))
        form = ChatFormat(self._name, self._planner.tokenizer, body, body.logprobs)
        return TextResponse(self._pump, choices, form, body.stream)

    async def complete(self, body: CompletionRequest) -> Response:
        choices = await self._plan(body.model, lambda: self._planner.completion(body))
        form = CompletionFormat(
            self._name, self._planner.tokenizer, body, body.logprobs is not None
        )
        return TextResponse(self._pump, choices, form, body.stream)

    async def respond(self, body: ResponsesRequest) -> Response:
        def plan() -> tuple[list[Item], Toolbox, list[Choice]]:
            earlier, own = body.previous_response_id, self._store.resolved(body.items)
            items = [*(self._store.conversation(earlier) if earlier else ()), *own]
            chat, toolbox = responses.as_chat(body, items)
            if body.truncation == "auto":
                return items, toolbox, plan_truncated(self._planner, chat)
            return items, toolbox, self._planner.chat(chat)

        def keep(response: Json) -> None:
            if body.store:
                self._store.add(items, response)

        try:
            items, toolbox, choices = await self._plan(body.model, plan)
        except ContextError as error:
            if not body.stream:
                raise
            # The Codex CLI compacts on this event, and not on a status.
            form, failure = ResponseFormat(self._name, body, Toolbox(), keep), as_api_error(error)
            return FailedStream(form.failing(failure), failure)
        form = ResponseFormat(self._name, body, toolbox, keep)
        return TextResponse(self._pump, choices, form, body.stream)

    async def get_response(self, name: str) -> Json:
        return self._store.response(name)

    async def delete_response(self, name: str) -> Json:
        self._store.remove(name)
        return {"id": name, "object": "response.deleted", "deleted": True}

    async def message(self, body: MessagesRequest) -> Response:
        budget = body.thinking.budget_tokens
        choices = await self._plan(
            body.model, lambda: self._planner.chat(anthropic.as_chat(body), budget)
        )
        form = MessageFormat(self._name, len(choices[0].request.prompt))
        return TextResponse(self._pump, choices, form, body.stream)

    async def count_tokens(self, body: CountRequest) -> Response:
        tokens = await self._plan(
            body.model, lambda: self._planner.prompt_of(anthropic.as_chat(body))
        )
        return JSONResponse({"input_tokens": len(tokens)})

    async def tokenize(self, body: TokenizeRequest) -> Response:
        tokens = await self._plan(body.model, lambda: self._planner.tokenize(body))
        context = self._planner.limits.context
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": context})

    async def detokenize(self, body: DetokenizeRequest) -> Response:
        text = await self._plan(body.model, lambda: self._planner.detokenize(body.tokens))
        return JSONResponse({"prompt": text, "content": text})  # as vLLM's and as llama.cpp's

    async def _plan(self, model: str | None, work: Callable[[], Plan]) -> Plan:
        check_model(model, self._options)
        return await asyncio.wrap_future(self._planning.submit(work))
