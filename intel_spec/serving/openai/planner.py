"""From a request's body to its choices. It runs on one thread, since tokenizers keep state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.modeling.base import requests_for
from intel_spec.modeling.causal_lm import SpeculativeModelForCausalLM
from intel_spec.serving.choice import Alphabet, Choice, Reading
from intel_spec.serving.errors import ApiError
from intel_spec.serving.grammar import Constraint, Grammars
from intel_spec.serving.openai.prompts import Prompts
from intel_spec.serving.openai.protocol import (
    ChatRequest,
    CompletionRequest,
    Function,
    Json,
    TextRequest,
    Tool,
    text_of,
)
from intel_spec.serving.options import MAX_CHOICES
from intel_spec.text.tokenizer import load_tokenizer, turn_ends

_COMPLETION_TOKENS = 16  # OpenAI's default
_COLDEST = 1e-5


class Planner:
    def __init__(
        self, model: SpeculativeModelForCausalLM, speculation: Mapping[str, Any], trusted: bool
    ) -> None:
        self._model, self._speculation = model, speculation
        self.pair, [usual] = requests_for(model, [0], **speculation)
        self._limits = self.pair.target.runner.limits
        self._tokenizer = load_tokenizer(model.model_save_dir, trusted)
        self._prompts = Prompts(self._tokenizer, self._limits.context)
        self.vocabulary = self._prompts.vocabulary
        # Answers are read on the scheduler's thread.
        self._alphabet = Alphabet(load_tokenizer(model.model_save_dir, trusted))
        own_eos = self._tokenizer.eos_token_id
        self._eos = set(usual.eos_token_ids) or ({own_eos} - {None})
        self._chat_eos = self._eos | turn_ends(self._tokenizer)
        self._grammars = Grammars(self._tokenizer, self._limits.vocabulary, self._chat_eos)

    def chat(self, body: ChatRequest) -> list[Choice]:
        if body.top_logprobs is not None and not body.logprobs:
            raise UsageError("top_logprobs needs logprobs. Set that to true.")
        tools = _offered_tools(body)
        prompt = self._prompts.chat(body, tools)
        reading = Reading(
            phase=self._prompts.phase_after(prompt),
            most_calls=(math.inf if body.parallel_tool_calls else 1) if tools else 0,
            top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        must_call, schema = body.tool_choice not in ("auto", "none"), _schema(body)
        if must_call or schema is not None or any(tool.strict for tool in tools):
            many = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
            constraint = self._grammars.compile(
                schema, tools, must_call, many, reading.phase != "answer"
            )
            reading = replace(reading, constraint=constraint, must_call=must_call)
        limit = body.max_completion_tokens or body.max_tokens or self._limits.context
        return self._choices([prompt], body, reading, limit, self._chat_eos)

    def completion(self, body: CompletionRequest) -> list[Choice]:
        given: Any = body.prompt
        is_single = isinstance(given, str) or not given or isinstance(given[0], int)
        texts = [given] if is_single else given
        if len(texts) * body.n > MAX_CHOICES:
            raise UsageError(
                f"A request may have {MAX_CHOICES} choices. Lower n, or split the prompts."
            )
        if body.echo and (body.logprobs is not None or body.suffix):
            raise UsageError("echo goes with neither logprobs nor suffix. Drop one.")
        prompts, ends = zip(*(self._prompts.completion(t, body.suffix) for t in texts), strict=True)
        eos = (self._eos if _schema(body) is None else self._chat_eos).union(*ends)
        constraint: Constraint | None = None
        if (schema := _schema(body)) is not None:
            constraint = self._grammars.compile(schema, (), False, False, False)
        reading = Reading(top_logprobs=body.logprobs, constraint=constraint, continues_prompt=True)
        choices = self._choices(prompts, body, reading, body.max_tokens or _COMPLETION_TOKENS, eos)
        for number, choice in enumerate(choices) if body.echo else ():
            text = texts[number // body.n]
            choice.start_with(text if isinstance(text, str) else self._tokenizer.decode(text))
        return choices

    def _choices(
        self,
        prompts: Sequence[list[int]],
        body: TextRequest,
        reading: Reading,
        limit: int,
        eos: set[int],
    ) -> list[Choice]:
        for name in "logit_bias", "stop_token_ids":
            if max(getattr(body, name), default=0) >= (size := self._limits.vocabulary):
                raise UsageError(f"{name} takes token ids below {size}. Correct it.")
        keywords = {"max_new_tokens": limit, "eos_token_id": sorted(eos), **self._speculation}
        if body.prediction and keywords.get("speculate", True):
            keywords["prediction"] = self._prompts.encode(
                text_of(body.prediction.content), "prediction"
            )
        keywords |= _sampling(body)
        requests = []
        for prompt in prompts:
            for _ in range(1 if keywords["do_sample"] else body.n):
                requests += requests_for(self._model, prompt, **keywords)[1]
        return [Choice(n, each, body, reading, self._alphabet) for n, each in enumerate(requests)]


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
