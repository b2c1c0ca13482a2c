"""From the text in a request's body to tokens."""

import inspect
import json
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.serving.errors import ApiError
from intel_spec.serving.openai.protocol import ChatRequest, Function, Json, Message, text_of
from intel_spec.text.byte_tokens import ByteVocabulary
from intel_spec.text.infill import encode_infill
from intel_spec.text.reply import END_THINK, THINK, Phase
from intel_spec.text.tokenizer import encode_chat
from intel_spec.text.tools import spell_out_tools

_MOST_CHARACTERS_PER_TOKEN = 32  # on average; longer text is refused before it is tokenized
_ENDING_TOKENS = 16  # enough to spell a tag and the blank lines after it


class Prompts:
    def __init__(self, tokenizer: Any, context: int) -> None:
        self.vocabulary = ByteVocabulary(tokenizer)
        self._tokenizer, self._context = tokenizer, context
        self._template = str(tokenizer.chat_template or "")
        self._may_think = THINK in self._template or THINK in tokenizer.get_added_vocab()

    def chat(self, body: ChatRequest, tools: list[Function]) -> list[int]:
        if not self._template:
            raise UsageError("This model has no chat template. Use /v1/completions.")
        variables: Json = self._hints(body) | body.chat_template_kwargs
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
        return self._fitting(encode_chat(self._tokenizer, messages, variables))

    def completion(self, prompt: str | list[int], suffix: str | None) -> tuple[list[int], set[int]]:
        """The tokens, and any more that end the answer."""
        tokens = self.encode(prompt, "prompt", not suffix) if isinstance(prompt, str) else prompt
        ends: set[int] = set()
        if suffix:
            self._check_size(suffix, "suffix")
            tokens, ends = encode_infill(self._tokenizer, tokens, suffix)
        return self._fitting(tokens), ends

    def encode(self, text: str, name: str, starts_text: bool = False) -> list[int]:
        self._check_size(text, name)
        return list(self._tokenizer.encode(text, add_special_tokens=starts_text, verbose=False))

    def phase_after(self, prompt: list[int]) -> Phase:
        """A template may open the thinking itself, or open and close it."""
        if not self._may_think:
            return "answer"
        spelled = b"".join(map(self.vocabulary.piece, prompt[-_ENDING_TOKENS:]))
        ending = spelled.decode(errors="ignore").rstrip()
        if ending.endswith(THINK):
            return "thinking"
        return "answer" if ending.endswith(END_THINK) else "unknown"

    def _hints(self, body: ChatRequest) -> Json:
        """OpenAI's fields as a template's variables. Those that it lacks change nothing."""
        hints: Json = {"reasoning_effort": body.reasoning_effort, "verbosity": body.verbosity}
        if body.reasoning_effort:
            hints["enable_thinking"] = body.reasoning_effort not in ("none", "minimal")
        return {name: value for name, value in hints.items() if value is not None}

    def _fitting(self, tokens: list[int]) -> list[int]:
        if len(tokens) >= self._context:
            raise self._too_long(f"{len(tokens)} tokens", "prompt")
        return tokens

    def _check_size(self, text: str, name: str) -> None:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self._context:
            raise self._too_long(f"{len(text)} characters", name)

    def _too_long(self, size: str, name: str) -> ApiError:
        message = f"The {name} has {size}, too many for the context of {self._context} tokens."
        return ApiError(400, f"{message} Shorten it.", name, "context_length_exceeded")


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
