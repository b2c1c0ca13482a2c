"""The bodies of requests. A field that is not here is refused, so that none is ignored.

Every collection stops at its first error, since a body can hold a million of them.
"""

import itertools
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StringConstraints, model_validator

from intel_spec.serving.transport.options import MAX_CHOICES

Json = dict[str, Any]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
StopString = Annotated[str, StringConstraints(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
Key = TypeVar("Key")
Entries = Annotated[dict[Key, Item], Field(fail_fast=True)]


class Strict(BaseModel):
    """An object that refuses unknown fields, and reads null as not given."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        """Clients send null for whatever they do not set. One unknown field is enough to refuse."""
        if not isinstance(body, dict):
            return body
        given = ((name, value) for name, value in body.items() if value is not None)
        return dict(itertools.islice(given, len(cls.model_fields) + 1))


class TextPart(BaseModel):
    """A part of a message that holds text."""

    type: Literal["text"]
    text: str


class ImageUrl(Strict):
    """An image, given as a data URL."""

    url: str
    detail: Literal["auto", "high"] = "auto"  # an image always gets the model's own resolution


class ImagePart(BaseModel):
    """A part of a message that holds an image."""

    type: Literal["image_url"]
    image_url: ImageUrl


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Content = str | Items[TextPart]


def text_of(content: Content | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


class FunctionCall(BaseModel):
    """The function that a call names, with its arguments."""

    name: str
    arguments: str | Json


class MessageCall(BaseModel):
    """A tool call in an earlier answer."""

    id: str | None = None
    function: FunctionCall


class Message(BaseModel):
    """Clients send replies back with fields of their own, which say nothing to a model."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[MessageCall] | None = None
    tool_call_id: str | None = None


class Function(Strict):
    """A function that the model may call, with the schema of its arguments."""

    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Strict):
    """A tool that the client offers."""

    type: Literal["function"] = "function"
    function: Function


class JsonSchema(Strict):
    """A JSON schema that the answer must follow."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema always binds
    definition: Json = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Strict):
    """The form that the answer must have: text, any JSON object, or a schema's."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("json_schema goes with the type json_schema, and with no other")
        return self


class Prediction(Strict):
    """Text that the answer will resemble, from which guesses are taken."""

    type: Literal["content"]
    content: Content


class StreamOptions(Strict):
    """The extras that a stream carries."""

    include_usage: bool = False
    include_obfuscation: bool = False  # it allows padding, and demands none


class TextStreamOptions(StreamOptions):
    """The extras that a completion's stream carries, with those of our own."""

    include_guesses: bool = False


class Sharing(Strict):
    """The fields by which a request says with whom it shares what the server has computed."""

    prompt_cache_key: str | None = None
    cache_salt: str | None = None


class TextRequest(Sharing):
    """The fields that chat completions and text completions share."""

    model: str | None = None
    max_tokens: Length | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: StopString | Annotated[Items[StopString], Field(max_length=16)] | None = None
    stop_token_ids: Items[TokenId] = Field([], max_length=1024)
    stream: bool = False
    stream_options: TextStreamOptions | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=10)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: Entries[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=1024
    )
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    user: str | None = None  # for the client's own books


class Bookkeeping(Strict):
    """These are about OpenAI's billing and routing, and cannot change an answer."""

    metadata: Entries[str, str] | None = None
    service_tier: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None


class ChatRequest(TextRequest, Bookkeeping):
    """The body of /v1/chat/completions."""

    messages: Items[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tools: Items[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Entries[Name, str | bool | int | float] = Field({}, max_length=32)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients send its opposite as well
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    modalities: Items[Literal["text"]] = ["text"]
    store: bool = False  # for OpenAI's dashboard, where nothing would be seen


class CompletionRequest(TextRequest):
    """The body of /v1/completions."""

    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    max_tokens: Count | None = None
    suffix: str | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Literal[1] = 1


class TokenizeRequest(Strict):
    """The body of /tokenize."""

    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = True
    messages: Items[Message] | None = Field(None, min_length=1, max_length=4096)
    tools: Items[Tool] = Field([], max_length=128)

    @model_validator(mode="after")
    def _has_one_input(self) -> "TokenizeRequest":
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give a prompt or messages, and not both")
        if self.tools if self.messages is None else not self.add_special_tokens:
            raise ValueError("tools go with messages, and add_special_tokens with a prompt")
        return self


class DetokenizeRequest(Strict):
    """The body of /detokenize."""

    model: str | None = None
    tokens: Items[TokenId]
