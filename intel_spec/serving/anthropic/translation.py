"""From a request for a message to one for a chat completion."""

import re
from collections.abc import Iterator, Sequence

from intel_spec.errors import UsageError
from intel_spec.serving.anthropic.protocol import (
    AssistantTurn,
    CountRequest,
    Image,
    Thought,
    ToolChange,
    ToolChoice,
    ToolReference,
    ToolResult,
    ToolUse,
    UserTurn,
)
from intel_spec.serving.anthropic.toolbox import Toolbox
from intel_spec.serving.openai.protocol import ChatRequest, Json, Sharing, TextPart
from intel_spec.serving.transport.bodies import validated

_PASSED_ON = {"max_tokens", "stream", "temperature", "top_p", "top_k", *Sharing.model_fields}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code's note to Anthropic. It stands first and changes, so it would end all reuse.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def as_chat(body: CountRequest) -> ChatRequest:
    toolbox, effort = Toolbox(body.tools, body.tool_choice.name), body.output_config.effort
    texts = [body.system] if isinstance(body.system, str) else [each.text for each in body.system]
    system = "\n\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for turn in body.messages:
        if isinstance(turn, UserTurn):
            messages += _from_user(turn, toolbox)
            effort = turn.output_config.effort or effort
        else:
            messages.append(_from_assistant(turn))
    chat = body.model_dump(include=_PASSED_ON) | {
        "messages": messages,
        "continue_final_message": body.messages[-1].role == "assistant",
        "stop": getattr(body, "stop_sequences", None),
        "tools": [{"function": each} for each in toolbox.functions.values()],
        "tool_choice": _choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "reasoning_effort": effort,
        "chat_template_kwargs": {"enable_thinking": body.thinking.type != "disabled"},
    }
    if wanted := body.output_config.format or body.output_format:
        schema = {"schema": wanted.definition}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    return validated(ChatRequest, chat)


def _choice(choice: ToolChoice) -> str | Json:
    if (choice.type == "tool") != bool(choice.name):
        raise UsageError(
            "tool_choice has a name with the type tool, and with no other. Correct it."
        )
    return _CHOICES.get(choice.type) or {"function": {"name": choice.name}}


def _from_user(turn: UserTurn, toolbox: Toolbox) -> Iterator[Json]:
    """Results come first, since they must follow their calls."""
    if turn.role == "system" and not turn.content:  # it only sets the effort
        return
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    results = [each for each in turn.content if isinstance(each, ToolResult)]
    for result in results:
        parts = ([_text("Error: ")] if result.is_error else []) + _parts(result.content, toolbox)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}
    others = [each for each in turn.content if not isinstance(each, ToolResult)]
    if others or not results:
        yield {"role": turn.role, "content": _parts(others, toolbox)}


def _from_assistant(turn: AssistantTurn) -> Json:
    if isinstance(blocks := turn.content, str):
        return {"role": "assistant", "content": blocks}
    thoughts = (each.thinking for each in blocks if isinstance(each, Thought))
    return {
        "role": "assistant",
        "content": [_text(each.text) for each in blocks if isinstance(each, TextPart)],
        "reasoning_content": "\n\n".join(thoughts) or None,
        "tool_calls": [
            {"id": each.id, "function": {"name": each.name, "arguments": each.input}}
            for each in blocks
            if isinstance(each, ToolUse)
        ],
    }


def _parts(
    blocks: str | Sequence[TextPart | Image | ToolChange | ToolReference], toolbox: Toolbox
) -> list[Json]:
    """Neighbouring texts are paragraphs."""
    if isinstance(blocks, str):
        return [_text(blocks)]
    parts: list[Json] = []
    for block in blocks:
        if isinstance(block, Image):
            url = f"data:{block.source.media_type};base64,{block.source.data}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
        else:
            gap = "\n\n" if parts and "text" in parts[-1] else ""
            text = block.text if isinstance(block, TextPart) else toolbox.apply(block)
            parts.append(_text(gap + text))
    return parts


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
