"""The bodies of requests. A block may carry fields that say nothing to a model."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from intel_spec.serving.openai.protocol import (
    Count,
    Effort,
    Fraction,
    Function,
    Items,
    Json,
    Length,
    Name,
    Sharing,
    StopString,
    Strict,
    TextPart,
)


class ImageSource(BaseModel):
    """An image's bytes, in base64."""

    type: Literal["base64"]
    media_type: str
    data: str


class Image(BaseModel):
    """A block that holds an image."""

    type: Literal["image"]
    source: ImageSource


class Thought(BaseModel):
    """A block that holds the thinking of an earlier answer."""

    type: Literal["thinking"]
    thinking: str


class ToolUse(BaseModel):
    """A block in which the assistant calls a tool."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(BaseModel):
    """A block that holds what a tool returned."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextPart | Image, Field(discriminator="type")]] = ""
    is_error: bool | None = None


class UserTurn(BaseModel):
    """A message from the user or the system."""

    role: Literal["user", "system"]
    content: str | Items[Annotated[TextPart | Image | ToolResult, Field(discriminator="type")]]


class AssistantTurn(BaseModel):
    """An earlier answer, or the start of the one to continue."""

    role: Literal["assistant"]
    content: str | Items[Annotated[TextPart | Thought | ToolUse, Field(discriminator="type")]]


class ClientTool(Strict):
    """A tool that the client offers and runs itself."""

    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    cache_control: Json | None = None  # every prefix is cached
    eager_input_streaming: bool | None = None  # and all input is streamed at once

    def as_function(self) -> Function:
        given = self.model_dump(include={"name", "description", "strict"})
        return Function(**given, parameters=self.input_schema)


class ToolChoice(Strict):
    """A rule for whether the answer calls a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    """The settings of the model's thinking."""

    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Length | None = None
    display: Literal["summarized"] = "summarized"  # it is shown whole


class OutputFormat(Strict):
    """A JSON schema that the answer must follow."""

    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Strict):
    """The answer's format, and the effort to spend on it."""

    format: OutputFormat | None = None
    effort: Effort | None = None


class CountRequest(Sharing):
    """The body of /v1/messages/count_tokens."""

    model: str | None = None
    messages: Items[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]] = Field(
        min_length=1, max_length=4096
    )
    system: str | Items[TextPart] = ""
    tools: Items[ClientTool] = Field([], max_length=128)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    cache_control: Json | None = None


class MessagesRequest(CountRequest):
    """The body of /v1/messages."""

    max_tokens: Length
    stop_sequences: Items[StopString] = Field([], max_length=16)
    stream: bool = False
    temperature: Fraction | None = None
    top_p: Fraction | None = None
    top_k: Count | None = None
    # These are about Anthropic's billing and routing, and cannot change an answer.
    metadata: Json | None = None
    service_tier: str | None = None
