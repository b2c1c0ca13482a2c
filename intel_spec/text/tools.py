"""Tells a model about tools where its chat template cannot."""

import json
from collections.abc import Sequence
from typing import Any

from intel_spec.text.reply import CALL, END_CALL

Message = dict[str, Any]

_INSTRUCTIONS = f"""You can call functions. These are available:
<tools>{{tools}}</tools>

To call some, answer in exactly this form, and with nothing else:
{CALL}[{{{{"name": "function_name", "arguments": {{{{"argument": "value"}}}}}}}}]{END_CALL}
Their results will follow in <tool_response> tags. If no function helps, answer in plain words."""


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Message]) -> list[Message]:
    """Tools, calls and results as ordinary turns."""
    plain: list[Message] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            content += CALL + json.dumps(calls, ensure_ascii=False) + END_CALL
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        plain.append(message | {"role": role, "content": content})
    if not tools:
        return plain
    text = _INSTRUCTIONS.format(tools=json.dumps(list(tools), ensure_ascii=False))
    if plain[0]["role"] == "system":
        text = f"{plain.pop(0)['content']}\n\n{text}"
    return [{"role": "system", "content": text}, *plain]
