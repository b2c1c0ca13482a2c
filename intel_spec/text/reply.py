"""Takes a streamed answer apart. How its text is cut into pieces never changes the result."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
# Up to the first end tag that is not inside a JSON string.
_CALL_BODY = re.compile(r'((?:[^"<]++|<(?!/tool_call>)|"(?:[^"\\]++|\\.)*+")*+)</tool_call>', re.S)
_BEFORE_CALL = re.compile(r"[\s\[,]*(?=\{)")

Phase = Literal["unknown", "thinking", "answer"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


def _before_partial(text: str, markers: Sequence[str]) -> int:
    """Where the text starts to be what may yet become a marker."""
    starts = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    return next((n for n in starts if any(m.startswith(text[n:]) for m in markers)), len(text))


class Reasoning:
    """Parts the thinking at the start of a reply from the answer."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self._held = ""
        self._skips_space = phase == "thinking"

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """The new thinking, and the new answer."""
        text, thinking = self._held + text, ""
        self._held = ""
        if self.phase == "unknown":
            if text.lstrip().startswith(THINK):
                self.phase, self._skips_space = "thinking", True
                text = text.lstrip().removeprefix(THINK)
            elif THINK.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self.phase = "answer"
        if self.phase == "thinking":
            thinking, ended, text = self._trimmed(text).partition(END_THINK)
            if ended:
                self.phase, self._skips_space = "answer", True
            elif not is_last:
                end = len(thinking[: _before_partial(thinking, [END_THINK])].rstrip())
                thinking, self._held = thinking[:end], thinking[end:]
        return thinking.rstrip(), self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._skips_space:
            text = text.lstrip()
            self._skips_space = not text
        return text


class Stops:
    """Ends the text before the stop string that is complete first."""

    def __init__(self, strings: Sequence[str], before: str = "") -> None:
        """A stop string may begin in the text `before`, which is not shown."""
        self.is_reached = False
        self._strings, self._held = strings, before
        self._shown = [False] * len(before)  # for each held character

    def add(self, text: str, is_last: bool = False) -> str:
        return self._add(text, True, is_last)

    def add_control(self, name: str) -> str:
        """A control token is never shown, and counts only if a stop string names it."""
        is_named = any(name in string for string in self._strings)
        return self._add(name, False, False) if is_named else ""

    def _add(self, text: str, is_shown: bool, is_last: bool) -> str:
        if self.is_reached:
            return ""
        text, shown = self._held + text, self._shown + [is_shown] * len(text)
        places = ((s, text.find(s, max(0, len(self._held) - len(s) + 1))) for s in self._strings)
        if found := [(at + len(string), at) for string, at in places if at >= 0]:
            self.is_reached, end = True, min(found)[1]
        else:
            end = len(text) if is_last else _before_partial(text, self._strings)
        self._held, self._shown = text[end:], shown[end:]
        return "".join(itertools.compress(text[:end], shown))


class ToolCalls:
    """Finds the calls of Qwen (an object in each tag) and of SmolLM2 (a list of them)."""

    def __init__(self, is_forced: bool = False) -> None:
        """If a call `is_forced`, the answer is all markup, and none of it is content."""
        self._held = ""
        self._follows_call = self._has_called = False
        self._is_forced = is_forced

    def add(self, text: str, is_last: bool = False) -> tuple[str, list[ToolCall]]:
        """The new content and calls. A tag that holds no call stays content."""
        rest, content, calls = self._held + text, "", list[ToolCall]()
        while True:
            if self._follows_call:
                rest = rest.lstrip()
                self._follows_call = not rest
            before, tag, body = rest.partition(CALL)
            closed = _CALL_BODY.match(body) if END_CALL in body else None
            if not (closed or (tag and is_last)):
                break
            found = _read_calls(closed[1]) if closed else _finished_calls(body)
            end = closed.end() if closed else None
            is_markup = found or (self._has_called and not closed)
            content += before.rstrip() if is_markup else before + tag + body[:end]
            self._has_called |= bool(found)
            rest, self._follows_call = body[end:] if closed else "", bool(found)
            calls += found
        open_from = len(before) if tag else _before_partial(rest, [CALL])
        is_plain = is_last and not (self._has_called and open_from < len(rest) - 1)
        end = len(rest) if is_plain else len(rest[:open_from].rstrip())
        self._held = rest[end:]
        return "" if self._is_forced else content + rest[:end], calls


def _finished_calls(body: str) -> list[ToolCall]:
    """Of a tag that the answer's end has cut off."""
    decoder, calls, end = json.JSONDecoder(strict=False), list[ToolCall](), 0
    while gap := _BEFORE_CALL.match(body, end):
        try:
            end = decoder.raw_decode(body, gap.end())[1]
        except (ValueError, RecursionError):
            break
        calls += _read_calls(body[gap.end() : end])
    return calls


def _read_calls(body: str) -> list[ToolCall]:
    try:
        value = json.loads(body, strict=False)
        json.dumps(value, ensure_ascii=False).encode()  # an escape can spell half a character
        return [_read_call(each) for each in (value if isinstance(value, list) else [value])]
    except (ValueError, RecursionError):
        return []


def _read_call(value: Any) -> ToolCall:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("a call has a name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(value["name"], arguments)
