"""Brings messages into the form that chat templates expect."""

import itertools
import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.options import check_depth, too_deep
from intel_spec.text.template import Message
from intel_spec.text.tools.calls import Json
from intel_spec.text.tools.syntax import Syntax

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_IMAGE_TYPES = ("image", "image_url")
_IMAGE = f"[{uuid.uuid4()}]"  # stands for one while a message is a string. No one can type it


def for_template(messages: Sequence[Message], syntax: Syntax) -> list[Message]:
    """Takes OpenAI's form too, with its text in parts and its arguments as strings of JSON."""
    entries = [_entry(message, number, syntax) for number, message in enumerate(messages)]
    result: list[Message] = []
    for is_result, run in itertools.groupby(entries, lambda each: each["role"] == "tool"):
        calls = result[-1].get("tool_calls", []) if result else []
        neighbours = list(run)
        result += _paired(neighbours, calls) if is_result else neighbours
    return result


def loop_start(messages: Sequence[Message]) -> int:
    """Gives the place after the last answer without calls, where the present loop of calls is."""
    answers = (
        place
        for place, each in enumerate(messages[:-1], 1)
        if each["role"] == "assistant" and "tool_calls" not in each
    )
    return max(answers, default=0)


def usual_role(role: str) -> str:
    """A role that only the model knows stays as it is written."""
    return _ROLES.get(role.strip().lower(), role)


def joined_parts(texts: Iterable[str]) -> str:
    """A line break parts two texts whose words would otherwise run together."""
    pieces: list[str] = []
    for text in filter(None, texts):
        before = pieces[-1] if pieces else " "
        is_apart = before[-1].isspace() or text[0].isspace() or _IMAGE in (before, text)
        pieces += [text] if is_apart else ["\n", text]
    return "".join(pieces)


def completed(tool: Json) -> Json:
    """Gives a tool every field that templates count on."""
    given = {name: value for name, value in tool["function"].items() if value is not None}
    parameters = dict(given.get("parameters") or {})
    parameters.setdefault("type", "object")
    parameters.setdefault("properties", {})
    function = {"name": given["name"], "description": ""} | given | {"parameters": parameters}
    return tool | {"function": function}


def image_parts(messages: Sequence[Message]) -> list[Message]:
    lists = (each["content"] for each in messages if isinstance(each.get("content"), list | tuple))
    return [part for parts in lists for part in parts if _is_image(part)]


def in_parts(message: Message) -> Message:
    """Gives a template's message in the form that the templates of models that see expect."""
    parts: list[Message] = []
    for text in message["content"].split(_IMAGE):
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return {**message, "content": parts[1:] or [{"type": "text", "text": ""}]}


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES


def _entry(message: Message, number: int, syntax: Syntax) -> Json:
    try:
        entry = {name: value for name, value in message.items() if value is not None}
        entry["role"] = usual_role(message["role"])
        if not isinstance(content := entry.get("content", ""), str):
            content = joined_parts(_IMAGE if _is_image(part) else part["text"] for part in content)
        entry["content"] = content
        if reasoning := entry.get("reasoning_content"):
            entry[syntax.reasoning_field] = reasoning
        if "tool_call_id" in entry:
            entry["tool_call_id"] = syntax.call_id(str(entry["tool_call_id"]))
        for place, call in enumerate(entry.pop("tool_calls", ())):
            name, arguments = call["function"]["name"], call["function"].get("arguments")
            entry.setdefault("tool_calls", []).append(
                {
                    "id": syntax.call_id(str(call.get("id") or f"call_{number}_{place}")),
                    "type": "function",
                    "function": {"name": str(name), "arguments": parsed_arguments(arguments)},
                }
            )
    except (AttributeError, KeyError, TypeError):
        raise UsageError(
            f"{repr(message)[:80]} is not a message. "
            'Give a dict such as {"role": "user", "content": "Hi"}.'
        ) from None
    return entry


def _paired(results: list[Json], calls: list[Json]) -> list[Json]:
    """Most templates show no ids, so results take the order of their calls, and their names."""
    places = {call["id"]: place for place, call in reversed(list(enumerate(calls)))}
    results.sort(key=lambda each: places.get(each.get("tool_call_id"), len(calls)))
    for call, result in zip(calls, results, strict=False):
        result.setdefault("tool_call_id", call["id"])
    for result in results:
        if (place := places.get(result.get("tool_call_id"))) is not None:
            result.setdefault("name", calls[place]["function"]["name"])
    return results


def parsed_arguments(arguments: Any) -> Any:
    """Templates write the JSON themselves."""
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        return {}
    name = "The JSON of a call's arguments"
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise too_deep(name) from None
    except ValueError:
        return arguments
    check_depth(value, name)
    return {} if value is None else value
