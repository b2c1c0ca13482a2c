"""Takes a streamed answer apart. How its text is cut into pieces never changes the result."""

import itertools
from collections.abc import Sequence
from typing import Literal, Protocol

from intel_spec.text.cursor import before_partial

THINK_TAGS = "<think>", "</think>"

Phase = Literal["unknown", "thinking", "answer"]


class Splitter(Protocol):
    """Parts a reply's thinking from its answer."""

    phase: Phase
    is_over: bool  # whether another speaker's turn has begun

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """The new thinking, and the new answer."""


class Reasoning:
    """The splitter for thinking that stands between two tags, at the start of a reply."""

    is_over = False

    def __init__(self, phase: Phase, tags: tuple[str, str] = THINK_TAGS) -> None:
        self.phase, (self._opener, self._closer) = phase, tags
        self._held = ""
        self._skips_space = phase == "thinking"

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        text, thinking = self._held + text, ""
        self._held = ""
        if self.phase == "unknown":
            if text.lstrip().startswith(self._opener):
                self.phase, self._skips_space = "thinking", True
                text = text.lstrip().removeprefix(self._opener)
            elif self._opener.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self.phase = "answer"
        if self.phase == "thinking":
            thinking, ended, text = self._trimmed(text).partition(self._closer)
            if ended:
                self.phase, self._skips_space = "answer", True
            elif not is_last:
                end = len(thinking[: before_partial(thinking, [self._closer])].rstrip())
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
        self.reached: str | None = None
        self._strings, self._held = strings, before
        self._shown = [False] * len(before)  # for each held character

    @property
    def is_reached(self) -> bool:
        return self.reached is not None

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
        if found := [(at + len(string), at, string) for string, at in places if at >= 0]:
            _, end, self.reached = min(found)
        else:
            end = len(text) if is_last else before_partial(text, self._strings)
        self._held, self._shown = text[end:], shown[end:]
        return "".join(itertools.compress(text[:end], shown))
