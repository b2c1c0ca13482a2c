"""gpt-oss, whose reply is a row of messages, each on a channel and perhaps to a function."""

import re
from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Emit, Read
from intel_spec.text.reply import Phase, Splitter
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.json_calls import read_arguments
from intel_spec.text.tools.literals import to_json
from intel_spec.text.tools.rules import Rules
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END, _CALL = "<|message|>", "<|end|>", "<|call|>"
_TO = f"{_CHANNEL}commentary to=functions."
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME.pattern})")
_OTHER_SPEAKER = re.compile(rf"{re.escape(_START)}\s*(user|system|developer|functions\.)")


class Harmony(Syntax):
    """This syntax makes each call a message of its own."""

    signs = _CHANNEL, _MESSAGE
    openers, inner_markers = (_TO,), (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    ends, reasoning_field = (_CALL,), "thinking"
    thinking = f"{_CHANNEL}analysis{_MESSAGE}", _END

    def splitter(self, phase: Phase) -> Splitter:
        return _Channels(phase)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        name = yield from cursor.word(NAME)
        yield from cursor.expect(_MESSAGE)
        log.begin(name)
        yield from read_arguments(cursor, log.write)
        log.end()

    def write(self, calls: Sequence[PastCall]) -> str:
        return "".join(f"{_TO}{c.name}{_MESSAGE}{to_json(c.arguments)}" for c in calls)

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        """The model waits for each result before its next call."""
        forms = (
            f"{_TO}{{}} {_CONSTRAIN}json",
            f"{_TO}{{}} json",
            f" to=functions.{{}}{_CHANNEL}commentary json",
        )
        return rules.one_of(
            rules.one_of(rules.text(form.format(name) + _MESSAGE) for form in forms)
            + f" {rules.json(schema)}"
            for name, schema in tools.items()
        )

    def answer_rule(
        self, rules: Rules, tools: Schemas, many: bool, otherwise: str | None, has_thought: bool
    ) -> str:
        options = [f"{rules.text(f'{_CHANNEL}final{_MESSAGE}')} {otherwise}"] if otherwise else []
        options += [self.calls_rule(rules, tools, many)] if tools else []
        return f"({rules.text(f'{_START}assistant')})? {rules.one_of(options)}"


class _Channels:
    """Gives the analysis as thinking, and the other messages as the answer.

    A call gets the one form of header that `Harmony.read` reads.
    """

    def __init__(self, phase: Phase) -> None:
        self.phase, self.is_over = phase, False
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
            if not (yield from cursor.scan([_MESSAGE], header.append)):
                return self._answer.append(_unless_markup("".join(header) + cursor.rest))
            if _OTHER_SPEAKER.search(text := "".join(header)):
                self.is_over = True
                return None
            recipient = _RECIPIENT.search(text)
            is_analysis = f"{_CHANNEL}analysis" in text and not recipient
            self.phase = "thinking" if is_analysis else "answer"
            self._answer += [f"{_TO}{recipient[1]}{_MESSAGE}"] if recipient else []
            yield from self._read_body()

    def _read_body(self) -> Read[None]:
        emit: Emit = (self._thinking if self.phase == "thinking" else self._answer).append
        if (yield from self._cursor.scan([_END], emit)):
            self.phase = "answer"
        else:
            emit(self._cursor.rest)
            self._cursor.at = len(self._cursor.text)


def _unless_markup(text: str) -> str:
    """A header that was cut off is dropped, but not an answer that came without any."""
    return "" if _START in text or _CHANNEL in text or text.startswith(" to=") else text
