"""An answer as OpenAI's response, whole or in events."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from intel_spec.runtime.answer import Answer, Delta
from intel_spec.serving.answers.blocks import Block, Blocks, Change
from intel_spec.serving.openai.protocol import Json
from intel_spec.serving.openai.responses.protocol import ResponsesRequest
from intel_spec.serving.openai.responses.toolbox import Toolbox, custom_input
from intel_spec.serving.transport.errors import ApiError
from intel_spec.serving.transport.outlet import named_event

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseFormat:
    """The writer of one answer for the Responses API."""

    def __init__(
        self, model: str, body: ResponsesRequest, toolbox: Toolbox, keep: Callable[[Json], object]
    ) -> None:
        """`keep` gets the finished response, before the client does."""
        self._head = body.settings() | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
        }
        self._streams, self._toolbox, self._keep = body.stream, toolbox, keep
        self._blocks, self._numbers = Blocks(), itertools.count()

    def opening(self) -> Iterator[str]:
        yield self._event("created", response=self._so_far("in_progress"))
        yield self.keep_alive()

    def keep_alive(self) -> str:
        """It is an event, since a comment does not reset the Codex CLI's timer."""
        return self._event("in_progress", response=self._so_far("in_progress"))

    def failing(self, error: ApiError) -> Iterator[str]:
        yield from self.opening()
        reason = {"code": error.code, "message": str(error)}
        yield self._event("failed", response=self._so_far("failed") | {"error": reason})

    def progress(self, index: int, deltas: Sequence[Delta]) -> Iterator[str]:
        for delta in deltas:
            for change in self._blocks.add(delta):
                yield from self._events(change)

    def closing(self, answers: Sequence[Answer]) -> Iterator[str]:
        response = self.whole(answers)
        yield self._event(response["status"], response=response)

    def whole(self, answers: Sequence[Answer]) -> Json:
        """A stream has shown the start of a call that broke off, so that keeps its place."""
        [answer], shown = answers, self._blocks.all
        response = self._head | {
            "status": "incomplete" if answer.finish_reason == "length" else "completed",
            "output": [
                self._item(each) for each in shown if self._streams or not each.is_broken_call
            ],
            "usage": _usage(answer),
        }
        if answer.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._keep(response)
        return response

    def _events(self, change: Change) -> Iterator[str]:
        step, block, text = change
        name, has_part = _EVENTS[block.kind], block.kind != "call"
        place: Json = {"item_id": _item_id(block), "output_index": block.index}
        place |= {"content_index": 0} if has_part else {}
        more: Json = {"logprobs": []} if block.kind == "text" else {}
        if step == "open":
            item: Json = (
                self._item(block)
                | {"status": "in_progress"}
                | ({"content": []} if has_part else {})
            )
            yield self._event("output_item.added", output_index=block.index, item=item)
            if has_part:
                yield self._event("content_part.added", **place, part=_part(block))
        elif not has_part and self._toolbox.callee(block.name).is_custom:
            if step == "close":  # only then can its text be taken out of the arguments
                item = self._item(block)
                yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
                yield self._event("custom_tool_call_input.done", **place, input=item["input"])
                yield self._event("output_item.done", output_index=block.index, item=item)
        elif step == "add":
            yield self._event(f"{name}.delta", **place, **more, delta=text)
        else:
            item = self._item(block)
            more |= (
                {"text": block.text}
                if has_part
                else {"name": item["name"], "arguments": block.text}
            )
            yield self._event(f"{name}.done", **place, **more)
            if has_part:
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _so_far(self, status: str) -> Json:
        output = list(map(self._item, self._blocks.all))
        return self._head | {"status": status, "output": output, "usage": None}

    def _item(self, block: Block) -> Json:
        head = {"id": _item_id(block), "status": "completed" if block.is_whole else "incomplete"}
        if block.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return head | {"type": "message", "role": "assistant", "content": [_part(block)]}
        callee = self._toolbox.callee(block.name)
        head |= {"call_id": f"call_{block.id}", "name": callee.name}
        head |= {"namespace": callee.namespace} if callee.namespace else {}
        if callee.is_custom:
            return head | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return head | {"type": "function_call", "arguments": block.text}

    def _event(self, kind: str, /, **fields: Any) -> str:
        return named_event(f"response.{kind}", **fields, sequence_number=next(self._numbers))


def _item_id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    part: Json = {"type": _EVENTS[block.kind], "text": block.text}
    return part | ({"annotations": [], "logprobs": []} if block.kind == "text" else {})


def _usage(answer: Answer) -> Json:
    stats = answer.stats
    return {
        "input_tokens": stats.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": stats.new_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": stats.prompt_tokens + stats.new_tokens,
    }
