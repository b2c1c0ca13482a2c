"""Muse Glimmer, whose reply is a row of messages: to itself, to tools or to the user."""

import re
from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.reply import Phase, Splitter
from intel_spec.text.tools.calls import CallLog, Json, PastCall
from intel_spec.text.tools.channels import MESSAGE, START, Channels
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax
from intel_spec.text.tools.tagged import Tags

_OPENER, _CLOSER = "<atem:function_calls>", "</atem:function_calls>"
_INVOKE, _INVOKE_END, _END = '<atem:invoke name="', "</atem:invoke>", "<|eom|>"
_TAGS = Tags('<atem:parameter name="', '">', "</atem:parameter>", "\n")
_TO_SELF = re.compile(r"to=self\s*$")


class Muse(Syntax):
    """This syntax has a tag for each call, and one for each argument."""

    signs = _OPENER, MESSAGE
    openers, closers, inner_markers = (_OPENER,), (_CLOSER,), (START, MESSAGE)
    ends, thinking = ("<|eot|>",), (f" to=self{MESSAGE}", _END)

    def splitter(self, phase: Phase) -> Splitter:
        return Channels(phase, _END, _judge)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        yield from cursor.expect(_INVOKE)
        while True:
            name = yield from cursor.word(NAME)
            yield from cursor.expect('">')
            yield from _TAGS.read(cursor, log, name, _INVOKE_END)
            if (yield from cursor.expect(_INVOKE, _CLOSER)) == _CLOSER:
                return

    def write(self, calls: Sequence[PastCall]) -> str:
        each = (f'{_INVOKE}{c.name}">\n{_TAGS.write(c)}{_INVOKE_END}\n' for c in calls)
        return f"{_OPENER}\n{''.join(each)}{_CLOSER}"

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        def message(name: str, schema: Json) -> str:
            header = rules.text(f' to={name}{MESSAGE}{_OPENER}\n{_INVOKE}{name}">\n')
            end = rules.text(f"{_INVOKE_END}\n{_CLOSER}")
            return f"{header} {_TAGS.rule(rules, schema)} {end}"

        call = rules.one_of(message(*each) for each in tools.items())
        return f"{call} ({rules.text(f'{_END}{START}assistant')} {call})*" if many else call

    def answer_rule(
        self, rules: Rules, tools: Schemas, many: bool, otherwise: str | None, has_thought: bool
    ) -> str:
        words = f"{literal(' to=user')}? {rules.text(MESSAGE)} {otherwise}"
        options = [words] if otherwise else []
        options += [self.calls_rule(rules, tools, many)] if tools else []
        return f"({rules.text(f'{START}assistant')})? {rules.one_of(options)}"


def _judge(header: str) -> tuple[Phase, str]:
    return "thinking" if _TO_SELF.search(header) else "answer", ""
