"""From the body of an OpenAI request to the session's requests, one for each choice."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.runtime.request.builder import Prompt
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.session import Session
from intel_spec.serving.openai.protocol import (
    ChatRequest,
    CompletionRequest,
    Json,
    TextRequest,
    text_of,
)
from intel_spec.serving.options import MAX_CHOICES

_COMPLETION_TOKENS = 16  # OpenAI's default
_COLDEST = 1e-5
_PASSED_ON = {
    *("stop_token_ids", "logit_bias", "repetition_penalty"),
    *("frequency_penalty", "presence_penalty"),
}


@dataclass(frozen=True)
class Choice:
    request: Request
    echo: str = ""  # what its text starts with


class Planner:
    def __init__(self, session: Session, speculation: Mapping[str, Any]) -> None:
        self._session, self._speculation = session, speculation
        self.tokenizer = session.models.tokenizer
        self._context = session.models.pair().limits.context
        usual = session.requests.build([0], speculation)  # a bad flag should show at the start
        self._eos = usual.stopping.ends or self.tokenizer.eos

    def chat(self, body: ChatRequest) -> list[Choice]:
        if body.top_logprobs is not None and not body.logprobs:
            raise UsageError("top_logprobs needs logprobs. Set that to true.")
        if not self.tokenizer.template:
            raise UsageError("This model has no chat template. Use /v1/completions.")
        names = {"messages", "tools", "tool_choice", "parallel_tool_calls"}
        options: Json = body.model_dump(include=names, exclude_none=True) | {
            "chat_template_kwargs": _hints(body) | body.chat_template_kwargs,
            "max_new_tokens": body.max_completion_tokens or body.max_tokens or self._context,
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
        }
        return self._choices(options.pop("messages"), body, options)

    def completion(self, body: CompletionRequest) -> list[Choice]:
        given: Any = body.prompt
        is_single = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_single else given
        if len(prompts) * body.n > MAX_CHOICES:
            raise UsageError(
                f"A request may have {MAX_CHOICES} choices. Lower n, or split the prompts."
            )
        if body.echo and (body.logprobs is not None or body.suffix):
            raise UsageError("echo goes with neither logprobs nor suffix. Drop one.")
        options = {
            "max_new_tokens": body.max_tokens or _COMPLETION_TOKENS,
            "eos_token_id": self._eos,
            "logprobs": body.logprobs,
            "suffix": body.suffix,
        }
        return [
            replace(choice, echo=self._spell(prompt)) if body.echo else choice
            for prompt in prompts
            for choice in self._choices(prompt, body, options)
        ]

    def _choices(self, prompt: Prompt, body: TextRequest, options: Json) -> list[Choice]:
        options = options | body.model_dump(include=_PASSED_ON) | _sampling(body)
        options |= {"stop_strings": body.stop, "json_schema": _schema(body), **self._speculation}
        if body.prediction and options.get("speculate", True):
            options["prediction"] = text_of(body.prediction.content)
        request = self._session.requests.build(prompt, options)
        return [Choice(replace(request, sample=number)) for number in range(body.n)]

    def _spell(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt, True)


def _sampling(body: TextRequest) -> Json:
    """What a request leaves out is as the checkpoint says, but it samples as OpenAI's API does."""
    if body.temperature is not None and body.temperature < _COLDEST:
        return {"do_sample": False}
    options = body.model_dump(include={"temperature", "top_p", "top_k", "min_p", "seed"})
    return options | {"do_sample": True} | ({"top_k": 0} if body.top_k == -1 else {})


def _schema(body: TextRequest) -> Json | None:
    wanted = body.response_format
    if not wanted or wanted.type == "text":
        return None
    return wanted.json_schema.definition if wanted.json_schema else {"type": "object"}


def _hints(body: ChatRequest) -> Json:
    """Gives OpenAI's fields as a template's variables. Those that it lacks change nothing."""
    hints = body.model_dump(include={"reasoning_effort", "verbosity"}, exclude_none=True)
    if body.reasoning_effort:
        hints["enable_thinking"] = body.reasoning_effort not in ("none", "minimal")
    return hints
