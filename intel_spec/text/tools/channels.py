"""Takes apart a reply that is a row of messages, each of which has a header."""

import re
from collections.abc import Callable

from intel_spec.text.cursor import Cursor, Emit, Read
from intel_spec.text.reply import Phase

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_OTHER_SPEAKER = re.compile(rf"{re.escape(START)}\s*(user|system|developer|tool|functions\.)")


class Channels:
    """Gives some messages as thinking, and the others as the answer."""

    def __init__(self, phase: Phase, end: str, judge: Callable[[str], tuple[Phase, str]]) -> None:
        """`judge` gives a header's phase, and what the answer gets in place of the header."""
        self.phase, self.is_over, self._end, self._judge = phase, False, end, judge
        self._cursor, self._thinking, self._answer = Cursor(), list[str](), list[str]()
        self._reader = self._read()

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        self._cursor.feed(self._reader, text, is_last)
        new = "".join(self._thinking), "".join(self._answer)
        del self._thinking[:], self._answer[:]
        return new

    def _read(self) -> Read[None]:
        cursor = self._cursor
        if self.phase != "unknown":  # the prompt ends within a message
            yield from self._read_body()
        while True:
            header: list[str] = []
            if not (yield from cursor.scan([MESSAGE], header.append)):
                return self._answer.append(_unless_markup("".join(header) + cursor.rest))
            if _OTHER_SPEAKER.search(text := "".join(header)):
                self.is_over = True
                return None
            self.phase, opening = self._judge(text)
            self._answer.append(opening)
            yield from self._read_body()

    def _read_body(self) -> Read[None]:
        emit: Emit = (self._thinking if self.phase == "thinking" else self._answer).append
        if (yield from self._cursor.scan([self._end], emit)):
            self.phase = "answer"
        else:
            emit(self._cursor.rest)
            self._cursor.at = len(self._cursor.text)


def _unless_markup(text: str) -> str:
    """A header that was cut off is dropped, but not an answer that came without any."""
    return "" if START in text or CHANNEL in text or text.startswith(" to=") else text
