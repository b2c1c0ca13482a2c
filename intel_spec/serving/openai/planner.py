"""From the body of an OpenAI request to the session's requests, one for each choice."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from intel_spec.decoding.loop import check_ids
from intel_spec.decoding.scopes import Client, Scope
from intel_spec.errors import UsageError
from intel_spec.runtime.request.builder import Prompt
from intel_spec.runtime.request.chat import Chat
from intel_spec.runtime.session import Session
from intel_spec.serving.answers.delivery import Choice
from intel_spec.serving.openai.efforts import template_variables
from intel_spec.serving.openai.protocol import (
    ChatRequest,
    CompletionRequest,
    Json,
    LateFunction,
    Sharing,
    TextRequest,
    TokenizeRequest,
    Tool,
    text_of,
)
from intel_spec.serving.transport.options import MAX_CHOICES

_COMPLETION_TOKENS = 16  # OpenAI's default
_COLDEST = 1e-5
_PASSED_ON = {
    *("stop_token_ids", "logit_bias", "repetition_penalty"),
    *("frequency_penalty", "presence_penalty"),
}


class Planner:
    """The translator of OpenAI's bodies into one session's requests."""

    def __init__(
        self, session: Session, speculation: Mapping[str, Any], usual_key: str | None = None
    ) -> None:
        """`usual_key` is the prompt_cache_key of the requests that have none."""
        self._session, self._speculation, self._usual_key = session, speculation, usual_key
        self.tokenizer = session.models.tokenizer
        self.limits = session.models.pair().limits
        usual = session.requests.build([0], speculation)  # a bad flag should show at the start
        self._eos = usual.stopping.ends or self.tokenizer.eos

    def chat(self, body: ChatRequest, most_thinking: int | None = None) -> list[Choice]:
        if body.top_logprobs is not None and not body.logprobs:
            raise UsageError("top_logprobs needs logprobs. Set that to true.")
        options: Json = self._chat_options(body) | {
            "max_new_tokens": body.most_tokens or self.limits.context,
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
        }
        messages, scope = options.pop("messages"), self._scope(body)
        return self._choices(messages, body, options, scope, most_thinking=most_thinking)

    def completion(self, body: CompletionRequest) -> list[Choice]:
        given: Any = body.prompt
        is_single = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_single else given
        if len(prompts) * body.n > MAX_CHOICES:
            raise UsageError(
                f"A request may have {MAX_CHOICES} choices. Lower n, or split the prompts."
            )
        if body.echo and body.suffix:
            raise UsageError("echo does not go with suffix. Drop one.")
        length = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
        options = {
            "max_new_tokens": self.limits.context if length == -1 else max(1, length),
            "eos_token_id": self._eos,
            "logprobs": body.logprobs,
            "suffix": body.suffix,
        }
        scores, scope = body.echo and body.logprobs is not None, self._scope(body)
        return [
            Choice(choice.request, self._spell(prompt) if body.echo else "", is_silent=not length)
            for prompt in prompts
            for choice in self._choices(prompt, body, options, scope, scores_prompt=scores)
        ]

    def tokenize(self, body: TokenizeRequest) -> Sequence[int]:
        """The result may be longer than the context, since clients count tokens to learn that."""
        if body.prompt is not None:
            self._session.requests.check_size(body.prompt, "prompt")
            return self.tokenizer.encode(body.prompt, body.add_special_tokens)
        return self.prompt_of(body)

    def prompt_of(self, body: ChatRequest | TokenizeRequest) -> Sequence[int]:
        options = self._chat_options(body)
        messages, chat = options.pop("messages"), Chat.among(options)
        return self._session.requests.encode_chat(messages, chat, self._scope(body))

    def detokenize(self, tokens: list[int]) -> str:
        if tokens:
            check_ids(tokens, self.limits)
        return self._spell(tokens)

    def _chat_options(self, body: ChatRequest | TokenizeRequest) -> Json:
        if body.add_generation_prompt == body.continue_final_message:
            raise UsageError(
                "add_generation_prompt must be the opposite of continue_final_message. Drop it."
            )
        if not (template := self.tokenizer.template):
            raise UsageError("This model has no chat template. Use /v1/completions.")
        options = body.model_dump(include={"messages", *Chat.declared()}, exclude_none=True)
        return options | {
            "tools": [_offered(each) for each in body.tools if isinstance(each, Tool)],
            "chat_template_kwargs": template_variables(body, template),
        }

    def _scope(self, body: Sharing) -> Scope:
        """A control token that is typed stays text, so in a chat they part whole messages."""
        if body.cache_salt and self.limits.own_prefixes:
            raise UsageError(
                "This device keeps prefixes by itself, for all clients alike. Drop cache_salt, "
                "or start the server with --no-prefix-cache.",
                "cache_salt",
            )
        salt, key = body.cache_salt or None, body.prompt_cache_key or self._usual_key
        separators = self._session.models.pair().target.separators(self.tokenizer.controls)
        return Scope(client=Client(salt, key, separators))

    def _choices(
        self, prompt: Prompt, body: TextRequest, options: Json, scope: Scope, **reading: Any
    ) -> list[Choice]:
        options = options | body.model_dump(include=_PASSED_ON) | _sampling(body)
        options |= {"stop_strings": body.stop, "json_schema": _schema(body), **self._speculation}
        takes_hints = options.get("speculate", True) and self.limits.writes == "tokens"
        if body.prediction and takes_hints:
            options["prediction"] = text_of(body.prediction.content)
        options |= {"min_new_tokens": body.min_tokens or None, "use_cache": body.cache_prompt}
        options |= {"eos_token_id": []} if body.ignore_eos else {}
        request = self._session.requests.build(prompt, options, scope)
        if request.grammar and (body.ignore_eos or body.min_tokens):
            raise UsageError("A schema says where its answer ends. Drop ignore_eos and min_tokens.")
        request = replace(request, reading=replace(request.reading, **reading))
        return [Choice(replace(request, sample=number)) for number in range(body.n)]

    def _spell(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt, True)


def _offered(tool: Tool) -> Json:
    function = tool.function.model_dump(exclude_none=True)
    function["defer_loading"] = isinstance(tool.function, LateFunction)
    return {"type": tool.type, "function": function}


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
