"""The body of a request. A field that is not here is ignored, and the log names it."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, Tag, field_validator

from intel_spec.serving.openai.protocol import (
    Entries,
    Fraction,
    Function,
    Items,
    Json,
    JsonSchema,
    Length,
    Name,
    Sharing,
)
from intel_spec.serving.transport.options import MAX_TOOLS
from intel_spec.serving.transport.shapes import Foreign, Shape, by_type, refusal

_SEND_IT_ALL = "Send the whole conversation as input"
_NO_LOGPROBS = "Ask /v1/chat/completions for logprobs"


class FunctionTool(Function):
    """A function that the client offers as a tool."""

    type: Literal["function"]


class InputFormat(Shape):
    """The form of a custom tool's text, which the model is told and not held to."""

    type: str
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Shape):
    """A tool of the client's that takes one text."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: InputFormat | None = None


class Namespace(Shape):
    """A named group of tools."""

    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(
        max_length=MAX_TOOLS
    )


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[Foreign, Tag("foreign")],
    by_type("function", "custom", "namespace"),
]


class Text(Shape):
    """A part of an item that holds text."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class InputImage(Shape):
    """A part of an item that holds an image."""

    type: Literal["input_image"]
    image_url: str


Content = str | Items[Annotated[Text | InputImage, Field(discriminator="type")]]


class MessageItem(Shape):
    """An item that holds one message."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    status: str | None = None


class CallItem(Shape):
    """An item that holds an earlier call of a function."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(Shape):
    """An item that holds an earlier call of a custom tool."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class OutputItem(Shape):
    """An item that holds what a tool returned."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content


class ReasoningItem(Shape):
    """An item that holds the thinking of an earlier answer."""

    type: Literal["reasoning"]
    summary: Items[Text] = Field([])
    content: Items[Text] | None = None


class ToolsItem(Shape):
    """An item that offers more tools, from there on."""

    type: Literal["additional_tools"]
    tools: Items[AnyTool] = Field(max_length=MAX_TOOLS)


class ItemReference(Shape):
    """An item that stands for one in the output of a stored response."""

    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    """A message and a reference may leave their types out."""
    if not isinstance(item, dict):
        return item
    if item.get("type") in ("compaction", "compaction_trigger"):
        raise refusal("Compaction by the server", _SEND_IT_ALL)
    usual = "item_reference" if "id" in item and "role" not in item else "message"
    return item | {"type": item.get("type") or usual}


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[OutputItem, Tag("function_call_output")]
    | Annotated[OutputItem, Tag("custom_tool_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[ItemReference, Tag("item_reference")]
    | Annotated[Foreign, Tag("foreign")],
    by_type(
        *("message", "reasoning", "additional_tools", "item_reference"),
        *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    ),
    BeforeValidator(_typed),
]


class NamedChoice(Shape):
    """The one tool that the answer must call."""

    type: Literal["function", "custom"]
    name: Name


class TextFormat(JsonSchema):
    """The form that the answer must have: text, any JSON object, or a schema's."""

    type: Literal["text", "json_object", "json_schema"] = "text"


class TextConfig(Shape):
    """The settings of the answer's text."""

    format: TextFormat = TextFormat()
    verbosity: Name | None = None


class ReasoningConfig(Shape):
    """The settings of the model's thinking."""

    effort: Name | None = None


class ResponsesRequest(Sharing):
    """The body of /v1/responses."""

    refused: ClassVar[Mapping[str, str]] = {
        "background": "Wait for the response, or stream it",
        "conversation": _SEND_IT_ALL,
        "prompt": "Send its text as instructions",
        "top_logprobs": _NO_LOGPROBS,
    }

    model: str | None = None
    input: str | Annotated[Items[Item], Field(max_length=4096)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Length | None = None
    tools: Items[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    stream: bool = False
    include: Items[str] = Field([])  # reasoning comes in the clear, and the rest is hosted
    truncation: Literal["disabled", "auto"] = "disabled"
    metadata: Entries[str, str] | None = None

    @field_validator("include")
    @classmethod
    def _has_no_logprobs(cls, names: list[str]) -> list[str]:
        if (name := "message.output_text.logprobs") in names:
            raise refusal(name, _NO_LOGPROBS)
        return names

    @property
    def items(self) -> list[Item]:
        given = self.input
        return [MessageItem(role="user", content=given)] if isinstance(given, str) else given

    def settings(self) -> Json:
        """Gives what a response repeats of its request."""
        names = {"instructions", "previous_response_id", "max_output_tokens", "metadata", "store"}
        names |= {"tool_choice", "parallel_tool_calls", "temperature", "top_p"}
        tools = [each.model_dump() for each in self.tools if not isinstance(each, Foreign)]
        return self.model_dump(include={*names, "reasoning", "truncation"}) | {"tools": tools}
