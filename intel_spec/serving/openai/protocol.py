"""The bodies of requests. A field that is not here is ignored, and the log names it.

Every collection stops at its first error, since a body can hold a million of them.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, Field, StringConstraints, Tag, model_validator

from intel_spec.serving.transport.options import MAX_CHOICES, MAX_TOOLS
from intel_spec.serving.transport.shapes import Foreign, Shape, by_type

Json = dict[str, Any]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
StopString = Annotated[str, StringConstraints(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
NoLimit = Literal[-1]  # as llama.cpp and Ollama say it
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
Key = TypeVar("Key")
Entries = Annotated[dict[Key, Item], Field(fail_fast=True)]


_USE_A_SCHEMA = "Give a JSON schema in response_format"
_LIMITS = AliasChoices("max_tokens", "n_predict")


class TextPart(Shape):
    """A part of a message that holds text."""

    type: Literal["text"]
    text: str


class ImageUrl(Shape):
    """An image, given as a data URL."""

    url: str


class ImagePart(Shape):
    """A part of a message that holds an image."""

    type: Literal["image_url"]
    image_url: ImageUrl


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Content = str | Items[TextPart]


def text_of(content: Content | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


class FunctionCall(Shape):
    """The function that a call names, with its arguments."""

    name: str
    arguments: str | Json


class MessageCall(Shape):
    """A tool call in an earlier answer."""

    id: str | None = None
    type: str = "function"
    function: FunctionCall


class Message(Shape):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[MessageCall] | None = None
    tool_call_id: str | None = None


class Function(Shape):
    """A function that the model may call, with the schema of its arguments."""

    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def announcement(self) -> str:
        """Describes it within a conversation, which leaves all that came before it cached."""
        given = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return f"You can call this tool too: {json.dumps(given, ensure_ascii=False)}"


class LateFunction(Function):
    """A function that a message announces, so that the prompt's start does not list it."""


class Tool(Shape):
    """A tool that the client offers."""

    refused: ClassVar[Mapping[str, str]] = {"custom": "Offer a function, or use /v1/responses"}

    type: Literal["function"] = "function"
    function: Function


class HostedTool(Foreign):
    """A tool that is not the client's own."""

    refused = Tool.refused


AnyTool = Annotated[
    Annotated[Tool, Tag("function")] | Annotated[HostedTool, Tag("foreign")],
    by_type("function", usual="function"),
]


class JsonSchema(Shape):
    """A JSON schema that the answer must follow."""

    definition: Json = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Shape):
    """The form that the answer must have: text, any JSON object, or a schema's."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("json_schema goes with the type json_schema, and with no other")
        return self


class Prediction(Shape):
    """Text that the answer will resemble, from which guesses are taken."""

    type: Literal["content"]
    content: Content


class StreamOptions(Shape):
    """The extras that a completion's stream carries."""

    include_usage: bool = False
    include_guesses: bool = False


class Sharing(Shape):
    """The fields by which a request says with whom it shares what the server has computed."""

    prompt_cache_key: str | None = None
    cache_salt: str | None = None


class TextRequest(Sharing):
    """The fields that chat completions and text completions share."""

    refused: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(["grammar", "json_schema", "structured_outputs"], _USE_A_SCHEMA),
        **dict.fromkeys(["guided_json", "guided_regex", "guided_choice"], _USE_A_SCHEMA),
        "functions": "Offer them as tools",
        "audio": "Ask for text alone",
    }

    model: str | None = None
    max_tokens: Length | NoLimit | None = Field(None, validation_alias=_LIMITS)
    min_tokens: Count = 0
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: StopString | Annotated[Items[StopString], Field(max_length=16)] | None = None
    stop_token_ids: Items[TokenId] = Field([], max_length=1024)
    stream: bool = False
    stream_options: StreamOptions | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=10)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: Entries[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=1024
    )
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    cache_prompt: bool = True
    best_of: Literal[1] = 1


class ChatSettings(Sharing):
    """The fields beside its messages that shape a chat's prompt."""

    tools: Items[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Entries[Name, str | bool | int | float] = Field({}, max_length=32)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients send its opposite as well
    reasoning_effort: Name | None = None
    think: bool | Name | None = None  # Ollama's switch, or an effort
    verbosity: Name | None = None


class ChatRequest(TextRequest, ChatSettings):
    """The body of /v1/chat/completions."""

    messages: Items[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: Length | NoLimit | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    modalities: Items[Literal["text"]] = Field(["text"])

    @property
    def most_tokens(self) -> int | None:
        given = self.max_completion_tokens or self.max_tokens
        return None if given == -1 else given


class CompletionRequest(TextRequest):
    """The body of /v1/completions."""

    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    max_tokens: Count | NoLimit | None = Field(None, validation_alias=_LIMITS)
    suffix: str | None = None
    echo: bool = False
    logprobs: TopCount | None = None


class TokenizeRequest(ChatSettings):
    """The body of /tokenize."""

    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = True
    messages: Items[Message] | None = Field(None, min_length=1, max_length=4096)

    @model_validator(mode="after")
    def _has_one_input(self) -> "TokenizeRequest":
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give a prompt or messages, and not both")
        if self.tools if self.messages is None else not self.add_special_tokens:
            raise ValueError("tools go with messages, and add_special_tokens with a prompt")
        return self


class DetokenizeRequest(Shape):
    """The body of /detokenize."""

    model: str | None = None
    tokens: Items[TokenId]
