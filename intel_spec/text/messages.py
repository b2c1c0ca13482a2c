"""Brings messages into the form that chat templates expect."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.text.reply import CALL, END_CALL
from intel_spec.text.template import Message

_IMAGE_TYPES = ("image", "image_url")
_IMAGE = f"[{uuid.uuid4()}]"  # stands for one while a message is a string. No one can type it
_INSTRUCTIONS = f"""You can call functions. These are available:
<tools>{{tools}}</tools>

To call some, answer in exactly this form, and with nothing else:
{CALL}[{{{{"name": "function_name", "arguments": {{{{"argument": "value"}}}}}}}}]{END_CALL}
Their results will follow in <tool_response> tags. If no function helps, answer in plain words."""


def for_template(message: Message) -> Message:
    """Takes OpenAI's form too, with its text in parts and its arguments as strings of JSON."""
    try:
        entry = {name: value for name, value in message.items() if value is not None}
        entry["role"] = message["role"].replace("developer", "system")
        if not isinstance(content := entry.get("content", ""), str):
            content = "".join(_IMAGE if _is_image(part) else part["text"] for part in content)
        entry["content"] = content
        if calls := entry.pop("tool_calls", None):
            entry["tool_calls"] = list(map(_call_for_template, calls))
    except (AttributeError, KeyError, TypeError):
        raise UsageError(
            f"{repr(message)[:80]} is not a message. "
            'Give a dict such as {"role": "user", "content": "Hi"}.'
        ) from None
    return entry


def image_parts(messages: Sequence[Message]) -> list[Message]:
    lists = (each["content"] for each in messages if isinstance(each.get("content"), list | tuple))
    return [part for parts in lists for part in parts if _is_image(part)]


def in_parts(message: Message) -> Message:
    """Gives a template's message in the form that the templates of models that see expect."""
    parts: list[Message] = []
    for text in message["content"].split(_IMAGE):
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return {**message, "content": parts[1:] or [{"type": "text", "text": ""}]}


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES


def _call_for_template(call: Mapping[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    function = {"name": name, "arguments": _parsed(arguments)}
    return {"id": call.get("id"), "type": "function", "function": function}


def _parsed(arguments: Any) -> Any:
    """Templates write the JSON themselves."""
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return arguments
    return value


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Message]) -> list[Message]:
    """Writes tools, calls and results as ordinary turns, for a template that knows none."""
    plain: list[Message] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            content += CALL + json.dumps(calls, ensure_ascii=False) + END_CALL
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        plain.append({**message, "role": role, "content": content})
    if not tools:
        return plain
    text = _INSTRUCTIONS.format(tools=json.dumps(list(tools), ensure_ascii=False))
    if plain[0]["role"] == "system":
        text = f"{plain.pop(0)['content']}\n\n{text}"
    return [{"role": "system", "content": text}, *plain]
