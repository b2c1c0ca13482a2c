"""The options that go with messages: tools, and the chat template's own variables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.models.storage.bundle import Json
from intel_spec.options import SWITCH, OptionGroup, ValueRule, list_of, option
from intel_spec.text.template import RESERVED_VARIABLES


def _function_of(tool: Any) -> Json:
    """Takes a tool in OpenAI's form, or the bare function that is inside one."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    is_named = isinstance(function, Mapping) and isinstance(function.get("name"), str)
    has_schema = function and is_named and isinstance(function.get("parameters") or {}, dict)
    return dict(function) if function and has_schema else {}


_UNSEEN = "strict", "defer_loading"
_NO_PARAMETERS = {"additionalProperties": False}
_TOOLS = list_of(
    'a list of dicts such as {"type": "function", "function": {"name": "f", "parameters": {}}}',
    lambda tool: bool(_function_of(tool)),
)
_CHOICE = ValueRule(
    "'auto', 'none', 'required' or one of the tools",
    lambda value: value in ("auto", "none", "required") or bool(_function_of(value)),
)
_VARIABLES = ValueRule(
    "a dict of the template's variables",
    lambda value: isinstance(value, Mapping) and all(isinstance(name, str) for name in value),
)


@dataclass(frozen=True)
class Chat(OptionGroup):
    """A conversation's tools, and what its template is told."""

    tools: Sequence[Json] = option((), _TOOLS)
    tool_choice: str | Json = option("auto", _CHOICE)
    parallel_tool_calls: bool = option(True, SWITCH)
    chat_template_kwargs: Json | None = option(None, _VARIABLES)
    continue_final_message: bool = option(False, SWITCH)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.must_call and not self.functions:
            raise UsageError(
                "tool_choice asks for a tool that is not in tools. Add it.", "tool_choice"
            )
        if taken := RESERVED_VARIABLES.intersection(self.chat_template_kwargs or ()):
            raise UsageError(f"chat_template_kwargs may not set {min(taken)}. Remove it.")

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def most_calls(self) -> float:
        return (math.inf if self.parallel_tool_calls else 1) if self.functions else 0

    @property
    def may_call_many(self) -> bool:
        return self.parallel_tool_calls and isinstance(self.tool_choice, str)

    @property
    def functions(self) -> list[Json]:
        """Lists the functions that the model is offered."""
        offered = [] if self.tool_choice == "none" else map(_function_of, self.tools)
        chosen = _function_of(self.tool_choice).get("name")
        return [each for each in offered if chosen in (None, each["name"])]

    @property
    def schemas(self) -> dict[str, Json]:
        """Gives the schema of each function's arguments."""
        return {
            each["name"]: {"type": "object"} | (each.get("parameters") or _NO_PARAMETERS)
            for each in self.functions
        }

    @property
    def offered(self) -> list[Json]:
        """Lists the tools as a prompt shows them. One at least must teach the model to call."""
        shown = [each for each in self.functions if not each.get("defer_loading")]
        return [
            {"type": "function", "function": {k: v for k, v in each.items() if k not in _UNSEEN}}
            for each in shown or self.functions
        ]
