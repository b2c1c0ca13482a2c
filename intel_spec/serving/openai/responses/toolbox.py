"""A model knows only functions. So these stand in for namespaces and for custom tools."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from intel_spec.serving.openai.protocol import Function, Json, LateFunction
from intel_spec.serving.openai.responses.protocol import (
    AnyTool,
    CallItem,
    CustomCallItem,
    CustomTool,
    FunctionTool,
    Namespace,
)
from intel_spec.serving.transport.bodies import validated
from intel_spec.text.tools.literals import as_value

_USUAL_NAMESPACE = "functions"
_TEXT = "input"  # the one argument of a custom tool's function


@dataclass(frozen=True)
class Callee:
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    """The functions that the model may call, and the way back from each to the client's tool."""

    def __init__(self, tools: Iterable[AnyTool] = ()) -> None:
        self.functions: dict[str, Function] = {}
        self._callees: dict[str, Callee] = {}
        self.add(tools)

    def add(self, tools: Iterable[AnyTool], is_late: bool = False) -> list[Function]:
        """Returns the new functions. The prompt's start leaves out those that are late."""
        added = []
        for tool in tools:
            if isinstance(tool, Namespace):
                for place, member in enumerate(tool.tools):
                    preface = "" if place else tool.description
                    added.append(self._add(member, is_late, tool.name, preface))
            elif isinstance(tool, FunctionTool | CustomTool):
                added.append(self._add(tool, is_late))
        return added

    def callee(self, name: str) -> Callee:
        """A model may leave the namespace out, if the name is then still that of one tool."""
        if name in self._callees:
            return self._callees[name]
        alike = [each for each in self._callees.values() if each.name == name]
        return alike[0] if len(alike) == 1 else Callee(name)

    def _add(
        self,
        tool: FunctionTool | CustomTool,
        is_late: bool,
        namespace: str | None = None,
        preface: str = "",
    ) -> Function:
        name, is_custom = _joined(namespace, tool.name), isinstance(tool, CustomTool)
        fields = {
            "name": name,
            "description": "\n\n".join(filter(None, [preface, tool.description])) or None,
            "parameters": _one_text(tool) if isinstance(tool, CustomTool) else tool.parameters,
            "strict": tool.strict if isinstance(tool, FunctionTool) else None,
        }
        function = validated(LateFunction if is_late else Function, fields)
        self.functions.setdefault(name, function)
        self._callees[name] = Callee(tool.name, namespace, is_custom)
        return function


def as_function_call(item: CallItem | CustomCallItem) -> Json:
    arguments = item.arguments if isinstance(item, CallItem) else {_TEXT: item.input}
    return {"name": _joined(item.namespace, item.name), "arguments": arguments}


def custom_input(arguments: str) -> str:
    """A lone text counts under any name. Anything else is the client's to complain of."""
    value = json.loads(as_value(arguments) or "null")
    given = value if isinstance(value, dict) else {}
    text = given.get(_TEXT, next(iter(given.values())) if len(given) == 1 else None)
    return text if isinstance(text, str) else arguments


def _joined(namespace: str | None, name: str) -> str:
    """Not every syntax of calls allows a dot in a name."""
    if not namespace or namespace == _USUAL_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def _one_text(tool: CustomTool) -> Json:
    about = "The tool's whole input."
    if tool.format and tool.format.definition:
        about += f" It follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
    text = {"type": "string", "description": about}
    return {"type": "object", "properties": {_TEXT: text}, "required": [_TEXT]}
