"""The bodies of requests. A field that is not here is ignored, and the log names it."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field, Tag

from intel_spec.serving.openai.protocol import (
    Count,
    Fraction,
    Function,
    Items,
    Json,
    Length,
    Name,
    Sharing,
    StopString,
    TextPart,
)
from intel_spec.serving.transport.options import MAX_TOOLS
from intel_spec.serving.transport.shapes import Foreign, Shape, by_type


class ImageSource(Shape):
    """An image's bytes, in base64."""

    type: Literal["base64"]
    media_type: str
    data: str


class Image(Shape):
    """A block that holds an image."""

    type: Literal["image"]
    source: ImageSource


class Thought(Shape):
    """A block that holds the thinking of an earlier answer."""

    type: Literal["thinking"]
    thinking: str


class ToolUse(Shape):
    """A block in which the assistant calls a tool."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ClientTool(Shape):
    """A tool that the client offers and runs itself."""

    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    defer_loading: bool = False  # until a block refers to it

    def as_function(self) -> Function:
        given = self.model_dump(include={"name", "description", "strict"})
        return Function(**given, parameters=self.input_schema)


AnyTool = Annotated[
    Annotated[ClientTool, Tag("custom")] | Annotated[Foreign, Tag("foreign")],
    by_type("custom", usual="custom"),
]


class ToolReference(Shape):
    """A block that stands for one of the request's tools."""

    type: Literal["tool_reference"]
    name: str = Field(validation_alias=AliasChoices("tool_name", "name"))


class ToolDefinition(Shape):
    """A block that holds a tool which is not among the request's."""

    type: Literal["tool_definition"]
    definition: AnyTool


class ToolChange(Shape):
    """A block that offers or withdraws a tool, from there on."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ToolReference | ToolDefinition = Field(discriminator="type")


class ToolResult(Shape):
    """A block that holds what a tool returned."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str | Items[Annotated[TextPart | Image | ToolReference, Field(discriminator="type")]]
    ) = ""
    is_error: bool | None = None


class OutputFormat(Shape):
    """A JSON schema that the answer must follow."""

    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Shape):
    """The answer's format, and the effort to spend on it."""

    format: OutputFormat | None = None
    effort: Name | None = None


UserBlock = Annotated[TextPart | Image | ToolResult | ToolChange, Field(discriminator="type")]
AssistantBlock = Annotated[
    Annotated[TextPart, Tag("text")]
    | Annotated[Thought, Tag("thinking")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[Foreign, Tag("foreign")],
    by_type("text", "thinking", "tool_use"),
]


class UserTurn(Shape):
    """A message from the user or the system."""

    role: Literal["user", "system"]
    content: str | Items[UserBlock] = ""
    output_config: OutputConfig = OutputConfig()  # its effort holds from there on


class AssistantTurn(Shape):
    """An earlier answer, or the start of the one to continue."""

    role: Literal["assistant"]
    content: str | Items[AssistantBlock]


class ToolChoice(Shape):
    """A rule for whether the answer calls a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Shape):
    """The settings of the model's thinking."""

    type: Name = "disabled"  # any other turns it on
    budget_tokens: Length | None = None


class CountRequest(Sharing):
    """The body of /v1/messages/count_tokens."""

    model: str | None = None
    messages: Items[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]] = Field(
        min_length=1, max_length=4096
    )
    system: str | Items[TextPart] = ""
    tools: Items[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier name of output_config.format


class MessagesRequest(CountRequest):
    """The body of /v1/messages."""

    max_tokens: Length
    stop_sequences: Items[StopString] = Field([], max_length=16)
    stream: bool = False
    temperature: Fraction | None = None
    top_p: Fraction | None = None
    top_k: Count | None = None
