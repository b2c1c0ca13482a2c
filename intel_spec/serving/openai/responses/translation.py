"""From a request for a response to one for a chat completion."""

from collections.abc import Sequence

from intel_spec.serving.openai.protocol import ChatRequest, Json, Sharing
from intel_spec.serving.openai.responses.protocol import (
    CallItem,
    Content,
    CustomCallItem,
    Item,
    MessageItem,
    OutputItem,
    ReasoningItem,
    ResponsesRequest,
    Text,
    ToolsItem,
)
from intel_spec.serving.openai.responses.toolbox import Toolbox, as_function_call
from intel_spec.serving.transport.bodies import validated

_PASSED_ON = {"stream", "temperature", "top_p", "parallel_tool_calls", *Sharing.model_fields}
_Said = MessageItem | ReasoningItem | CallItem | CustomCallItem | OutputItem


def as_chat(body: ResponsesRequest, items: Sequence[Item]) -> tuple[ChatRequest, Toolbox]:
    """The `items` are the earlier ones and the body's own, with no references."""
    toolbox = Toolbox(body.tools)
    messages: list[Json] = (
        [{"role": "system", "content": body.instructions}] if body.instructions else []
    )
    for item in items:
        if isinstance(item, ToolsItem):
            _offer(messages, item, toolbox)
        elif isinstance(item, _Said):
            _add(messages, item)
    last, choice, wanted = body.items[-1:], body.tool_choice, body.text.format
    chat = body.model_dump(include=_PASSED_ON) | {
        "messages": messages,
        "continue_final_message": any(map(_is_unfinished, last)),
        "max_tokens": body.max_output_tokens,
        "tools": [{"function": each} for each in toolbox.functions.values()],
        "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
        "reasoning_effort": body.reasoning.effort,
        "verbosity": body.text.verbosity,
        "response_format": {
            "type": wanted.type,
            "json_schema": {"schema": wanted.definition} if wanted.type == "json_schema" else None,
        },
    }
    return validated(ChatRequest, chat), toolbox


def _is_unfinished(item: Item) -> bool:
    is_said = isinstance(item, MessageItem) and item.role == "assistant"
    return is_said and getattr(item, "status", None) in ("in_progress", "incomplete")


def _offer(messages: list[Json], item: ToolsItem, toolbox: Toolbox) -> None:
    """Tools that come after an answer are described in their place, so what is before is reused."""
    is_late = any(each["role"] == "assistant" for each in messages)
    if (functions := toolbox.add(item.tools, is_late)) and is_late:
        text = "\n\n".join(each.announcement() for each in functions)
        messages.append({"role": "system", "content": text})


def _add(messages: list[Json], item: _Said) -> None:
    """The assistant's thinking, words and calls are one message, in that order."""
    if isinstance(item, OutputItem):
        result = {"tool_call_id": item.call_id, "content": _parts(item.output)}
        return messages.append({"role": "tool", **result})
    if isinstance(item, MessageItem) and item.role != "assistant":
        return messages.append({"role": item.role, "content": _parts(item.content)})
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    message = messages[-1]
    if isinstance(item, ReasoningItem):
        thoughts = [
            message.get("reasoning_content"),
            *(t.text for t in item.content or item.summary),
        ]
        message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
    elif isinstance(item, CallItem | CustomCallItem):
        message["tool_calls"].append({"id": item.call_id, "function": as_function_call(item)})
    else:
        message["content"] += _parts(item.content)
    return None


def _parts(content: Content) -> list[Json]:
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "image_url", "image_url": {"url": part.image_url}}
        for part in ([Text(type="text", text=content)] if isinstance(content, str) else content)
    ]
