"""From a request's body to its choices. It runs on one thread, since tokenizers keep state."""

import inspect
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.modeling.base import requests_for
from intel_spec.modeling.causal_lm import SpeculativeModelForCausalLM
from intel_spec.serving.choice import Choice, Reading
from intel_spec.serving.errors import ApiError
from intel_spec.serving.grammar import Constraint, Grammars
from intel_spec.serving.options import MAX_CHOICES
from intel_spec.serving.protocol import (
    ChatRequest,
    CompletionRequest,
    Function,
    Json,
    Message,
    TextRequest,
    Tool,
    text_of,
)
from intel_spec.text.byte_tokens import ByteVocabulary
from intel_spec.text.infill import encode_infill
from intel_spec.text.reply import END_THINK, THINK
from intel_spec.text.tokenizer import encode_chat, load_tokenizer
from intel_spec.text.tools import spell_out_tools

_COMPLETION_TOKENS = 16  # OpenAI's default
_MOST_CHARACTERS_PER_TOKEN = 32  # on average; longer text is refused before it is tokenized
_COLDEST = 1e-5


class Planner:
    def __init__(
        self, model: SpeculativeModelForCausalLM, speculation: Mapping[str, Any], trusted: bool
    ) -> None:
        self._model, self._speculation = model, speculation
        self.pair, [usual] = requests_for(model, [0], **speculation)
        self._limits = self.pair.target.runner.limits
        self._tokenizer, self._for_answers = (
            load_tokenizer(model.model_save_dir, trusted) for _ in "12"
        )
        self.vocabulary = ByteVocabulary(self._tokenizer)
        own_eos = self._tokenizer.eos_token_id
        self._eos = set(usual.eos_token_ids) or ({own_eos} - {None})
        self._grammars = Grammars(self._tokenizer, self._limits.vocabulary, self._eos)
        self._template = str(self._tokenizer.chat_template or "")

    def chat(self, body: ChatRequest) -> list[Choice]:
        if not self._template:
            raise UsageError("This model has no chat template. Use /v1/completions.")
        if body.top_logprobs is not None and not body.logprobs:
            raise UsageError("top_logprobs needs logprobs. Set that to true.")
        tools = _offered_tools(body)
        prompt = self._chat_prompt(body, tools)
        reading = Reading(
            phase=self._phase(prompt),
            most_calls=(math.inf if body.parallel_tool_calls else 1) if tools else 0,
            top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        must_call, schema = body.tool_choice not in ("auto", "none"), _schema(body)
        if must_call or schema is not None or any(tool.strict for tool in tools):
            many = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
            constraint = self._grammars.compile(
                schema, tools, must_call, many, reading.phase != "answer"
            )
            reading = replace(reading, constraint=constraint)
        limit = body.max_completion_tokens or body.max_tokens or self._limits.context
        return self._choices([prompt], body, reading, limit, self._eos)

    def completion(self, body: CompletionRequest) -> list[Choice]:
        given: Any = body.prompt
        texts = (
            [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        )
        if len(texts) * body.n > MAX_CHOICES:
            raise UsageError(
                f"A request may have {MAX_CHOICES} choices. Lower n, or split the prompts."
            )
        if body.echo and (body.logprobs is not None or body.suffix):
            raise UsageError("echo goes with neither logprobs nor suffix. Drop one.")
        prompts, eos = [], self._eos
        for text in texts:
            if isinstance(text, str):
                self._check_size(text, "prompt")
                text = self._tokenizer.encode(
                    text, add_special_tokens=not body.suffix, verbose=False
                )
            if body.suffix:
                self._check_size(body.suffix, "suffix")
                text, ends = encode_infill(self._tokenizer, text, body.suffix)
                eos = eos | ends
            prompts.append(text)
        constraint: Constraint | None = None
        if (schema := _schema(body)) is not None:
            constraint = self._grammars.compile(schema, (), False, False, False)
        reading = Reading(top_logprobs=body.logprobs, constraint=constraint, continues_prompt=True)
        choices = self._choices(prompts, body, reading, body.max_tokens or _COMPLETION_TOKENS, eos)
        for number, choice in enumerate(choices) if body.echo else ():
            text = texts[number // body.n]
            choice.start_with(text if isinstance(text, str) else self._tokenizer.decode(text))
        return choices

    def _chat_prompt(self, body: ChatRequest, tools: list[Function]) -> list[int]:
        variables: Json = dict(body.chat_template_kwargs)
        # Among these is the template itself, which is code.
        reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        if taken := sorted(reserved & variables.keys()):
            raise UsageError(f"chat_template_kwargs may not set {taken[0]}. Remove it.")
        messages = list(map(_for_template, body.messages))
        described = [
            {"type": "function", "function": tool.model_dump(exclude_none=True, exclude={"strict"})}
            for tool in tools
        ]
        if "tools" not in self._template:
            messages = spell_out_tools(messages, described)
        elif described:
            variables["tools"] = described
        self._check_size(json.dumps([messages, variables], ensure_ascii=False), "messages")
        return encode_chat(self._tokenizer, messages, variables)

    def _phase(self, prompt: list[int]) -> Any:
        if THINK not in self._template and THINK not in self._tokenizer.get_added_vocab():
            return "answer"
        end = b"".join(map(self.vocabulary.piece, prompt[-16:])).decode(errors="ignore").rstrip()
        return (
            "thinking"
            if end.endswith(THINK)
            else "answer"
            if end.endswith(END_THINK)
            else "unknown"
        )

    def _check_size(self, text: str, name: str) -> None:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self._limits.context:
            raise self._too_long(f"{len(text)} characters", name)

    def _too_long(self, size: str, name: str) -> ApiError:
        message = (
            f"The {name} has {size}, too many for the context of {self._limits.context} tokens."
        )
        return ApiError(400, f"{message} Shorten it.", name, "context_length_exceeded")

    def _choices(
        self,
        prompts: list[list[int]],
        body: TextRequest,
        reading: Reading,
        limit: int,
        eos: set[int],
    ) -> list[Choice]:
        if max(body.logit_bias, default=0) >= self._limits.vocabulary:
            raise UsageError(
                f"logit_bias takes token ids below {self._limits.vocabulary}. Correct it."
            )
        keywords = {"max_new_tokens": limit, "eos_token_id": sorted(eos), **self._speculation}
        if body.prediction and keywords.get("speculate", True):
            self._check_size(text := text_of(body.prediction.content), "prediction")
            keywords["prediction"] = self._tokenizer.encode(
                text, add_special_tokens=False, verbose=False
            )
        keywords |= _sampling(body)
        requests = []
        for prompt in prompts:
            if len(prompt) >= self._limits.context:
                raise self._too_long(f"{len(prompt)} tokens", "prompt")
            for _ in range(1 if keywords["do_sample"] else body.n):
                requests += requests_for(self._model, prompt, **keywords)[1]
        return [
            Choice(n, each, body, reading, self._for_answers) for n, each in enumerate(requests)
        ]


def _sampling(body: TextRequest) -> Json:
    """What a request leaves out is as the checkpoint says, but it samples as OpenAI's API does."""
    keywords: Json = {"do_sample": body.temperature is None or body.temperature >= _COLDEST}
    names = ["repetition_penalty"]
    if keywords["do_sample"]:
        names += ["temperature", "top_p", "top_k", "min_p", "seed"]
        keywords["num_return_sequences"] = body.n
    keywords |= {name: value for name in names if (value := getattr(body, name)) is not None}
    return keywords | ({"top_k": 0} if keywords.get("top_k") == -1 else {})


def _schema(body: TextRequest) -> Json | None:
    wanted = body.response_format
    if not wanted or wanted.type == "text":
        return None
    return wanted.json_schema.definition if wanted.json_schema else {"type": "object"}


def _offered_tools(body: ChatRequest) -> list[Function]:
    tools, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, Tool):
        tools = [tool for tool in tools if tool.name == choice.function.name]
    if choice not in ("auto", "none") and not tools:
        raise ApiError(
            400, "tool_choice asks for a tool that is not in tools. Add it.", "tool_choice"
        )
    return [] if choice == "none" else tools


def _for_template(message: Message) -> Json:
    entry = message.model_dump(exclude_none=True, exclude={"content", "tool_calls"})
    entry |= {
        "role": message.role.replace("developer", "system"),
        "content": text_of(message.content),
    }
    if message.tool_calls:
        entry["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": _parsed(call.function.arguments),
                },
            }
            for call in message.tool_calls
        ]
    return entry


def _parsed(arguments: str | Json) -> Any:
    """Templates write the JSON themselves."""
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return arguments
    return value
