"""gpt-oss, whose reply is a row of messages, each on a channel and perhaps to a function."""

import re
from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.reply import Phase, Splitter
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.channels import CHANNEL, MESSAGE, START, Channels
from intel_spec.text.tools.json_calls import read_arguments
from intel_spec.text.tools.literals import to_json
from intel_spec.text.tools.rules import Rules
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax

_CONSTRAIN, _END, _CALL = "<|constrain|>", "<|end|>", "<|call|>"
_TO = f"{CHANNEL}commentary to=functions."
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME.pattern})")


class Harmony(Syntax):
    """This syntax makes each call a message of its own."""

    signs = CHANNEL, MESSAGE
    openers, inner_markers = (_TO,), (START, CHANNEL, _CONSTRAIN, MESSAGE, _END)
    ends, reasoning_field = (_CALL,), "thinking"
    thinking = f"{CHANNEL}analysis{MESSAGE}", _END

    def splitter(self, phase: Phase) -> Splitter:
        return Channels(phase, _END, _judge)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        name = yield from cursor.word(NAME)
        yield from cursor.expect(MESSAGE)
        log.begin(name)
        yield from read_arguments(cursor, log.write)
        log.end()

    def write(self, calls: Sequence[PastCall]) -> str:
        return "".join(f"{_TO}{c.name}{MESSAGE}{to_json(c.arguments)}" for c in calls)

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        """The model waits for each result before its next call."""
        forms = (
            f"{_TO}{{}} {_CONSTRAIN}json",
            f"{_TO}{{}} json",
            f" to=functions.{{}}{CHANNEL}commentary json",
        )
        return rules.one_of(
            rules.one_of(rules.text(form.format(name) + MESSAGE) for form in forms)
            + f" {rules.json(schema)}"
            for name, schema in tools.items()
        )

    def answer_rule(
        self, rules: Rules, tools: Schemas, many: bool, otherwise: str | None, has_thought: bool
    ) -> str:
        options = [f"{rules.text(f'{CHANNEL}final{MESSAGE}')} {otherwise}"] if otherwise else []
        options += [self.calls_rule(rules, tools, many)] if tools else []
        return f"({rules.text(f'{START}assistant')})? {rules.one_of(options)}"


def _judge(header: str) -> tuple[Phase, str]:
    """A call gets the one form of header that `Harmony.read` reads."""
    if recipient := _RECIPIENT.search(header):
        return "answer", f"{_TO}{recipient[1]}{MESSAGE}"
    return "thinking" if f"{CHANNEL}analysis" in header else "answer", ""
