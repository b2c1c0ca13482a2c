"""The body of a request. An item may carry fields that say nothing to a model."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from intel_spec.serving.openai.protocol import (
    Bookkeeping,
    Effort,
    Fraction,
    Function,
    Items,
    Json,
    JsonSchema,
    Length,
    Name,
    Sharing,
    StreamOptions,
    Strict,
    Verbosity,
)


class Text(BaseModel):
    """A part of an item that holds text."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class InputImage(BaseModel):
    """A part of an item that holds an image."""

    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "high", "original"] | None = None


Content = str | Items[Annotated[Text | InputImage, Field(discriminator="type")]]


class MessageItem(BaseModel):
    """An item that holds one message."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    status: str | None = None


class CallItem(BaseModel):
    """An item that holds an earlier call of a function."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class OutputItem(BaseModel):
    """An item that holds what a function returned."""

    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(BaseModel):
    """An item that holds the thinking of an earlier answer."""

    type: Literal["reasoning"]
    summary: Items[Text] = []
    content: Items[Text] | None = None


def _type_of(item: Any) -> str:
    """A message may leave its type out."""
    return str(item.get("type", "message") if isinstance(item, dict) else getattr(item, "type", ""))


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[OutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_type_of),
]


class FunctionTool(Function):
    """A function that the client offers as a tool."""

    type: Literal["function"]


class NamedChoice(Strict):
    """The one function that the answer must call."""

    type: Literal["function"]
    name: Name


class TextFormat(JsonSchema):
    """The form that the answer must have: text, any JSON object, or a schema's."""

    type: Literal["text", "json_object", "json_schema"] = "text"


class TextConfig(Strict):
    """The settings of the answer's text."""

    format: TextFormat = TextFormat()
    verbosity: Verbosity | None = None


class ReasoningConfig(Strict):
    """The settings of the model's thinking."""

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # it is shown whole


class ResponsesRequest(Sharing, Bookkeeping):
    """The body of /v1/responses."""

    model: str | None = None
    input: str | Annotated[Items[Item], Field(max_length=4096)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Length | None = None
    tools: Items[FunctionTool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    stream: bool = False
    stream_options: StreamOptions | None = None
    include: Items[Literal["reasoning.encrypted_content"]] = Field([])  # it comes in the clear
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    user: str | None = None

    @property
    def items(self) -> list[Item]:
        given = self.input
        return [MessageItem(role="user", content=given)] if isinstance(given, str) else given

    def settings(self) -> Json:
        """Gives what a response repeats of its request."""
        names = {"instructions", "previous_response_id", "max_output_tokens", "metadata", "store"}
        names |= {"tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p"}
        return self.model_dump(include={*names, "reasoning", "truncation"})
