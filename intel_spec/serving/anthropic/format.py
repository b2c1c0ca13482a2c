"""An answer as Anthropic's message, whole or in events."""

import json
import uuid
from collections.abc import Iterator, Sequence

from intel_spec.decoding.stats import Stats
from intel_spec.runtime.answer import Answer, Delta
from intel_spec.serving.answers.blocks import Block, Blocks
from intel_spec.serving.openai.protocol import Json
from intel_spec.serving.transport.outlet import named_event
from intel_spec.text.tools.literals import as_value

_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageFormat:
    """The writer of one answer for the Messages API."""

    def __init__(self, model: str, prompt_tokens: int) -> None:
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"], self._prompt_tokens = model, prompt_tokens
        self._blocks = Blocks()
        self._stop_string: str | None = None

    def opening(self) -> Iterator[str]:
        usage = _usage(Stats(prompt_tokens=self._prompt_tokens))
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield named_event("message_start", message=self._head | empty)

    def keep_alive(self) -> str:
        return named_event("ping")

    def progress(self, index: int, deltas: Sequence[Delta]) -> Iterator[str]:
        for delta in deltas:
            self._stop_string = delta.stop_string
            for change, block, text in self._blocks.add(delta):
                if change == "open":
                    content = _content(block)
                    yield named_event(
                        "content_block_start", index=block.index, content_block=content
                    )
                elif change == "add":
                    kind, field = _DELTAS[block.kind]
                    piece = {"type": kind, field: text}
                    yield named_event("content_block_delta", index=block.index, delta=piece)
                else:
                    yield named_event("content_block_stop", index=block.index)

    def closing(self, answers: Sequence[Answer]) -> Iterator[str]:
        [answer] = answers
        yield named_event("message_delta", delta=self._ending(answer), usage=_usage(answer.stats))
        yield named_event("message_stop")

    def whole(self, answers: Sequence[Answer]) -> Json:
        [answer] = answers
        content = [_content(each) for each in self._blocks.all if not each.is_broken_call]
        usage = _usage(answer.stats)
        return self._head | {"content": content, **self._ending(answer), "usage": usage}

    def _ending(self, answer: Answer) -> Json:
        usual = "end_turn" if self._stop_string is None else "stop_sequence"
        reason = _REASONS.get(answer.finish_reason or "", usual)
        string = self._stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": string}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    value = json.loads(as_value(block.text or "{}") or "null")
    arguments = value if isinstance(value, dict) else {"arguments": block.text}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _usage(stats: Stats) -> Json:
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.new_tokens,
    }
