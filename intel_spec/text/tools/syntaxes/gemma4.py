"""Gemma 4: <|tool_call>call:f{key:<|"|>text<|"|>}<tool_call|>, and its channel of thought."""

import re
from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.literals import GEMMA_QUOTE, read_members
from intel_spec.text.tools.notation import Notation, ValueRules
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax, keywords_of

_OPENER, _CLOSER = "<|tool_call>", "<tool_call|>"
_NOTATION = Notation({True: "true", False: "false", None: "null"}, ",", ":", GEMMA_QUOTE)


class Gemma4(Syntax):
    """This syntax has bare keys, and a token that quotes strings."""

    signs = (_OPENER,)
    openers, closers, inner_markers = (_OPENER,), (_CLOSER,), (GEMMA_QUOTE, "<|channel>")
    ends = ("<|tool_response>",)
    thinking = "<|channel>thought", "<channel|>"

    def mend(self, prompt: str) -> str:
        """Its template ends the turn after words that precede calls, and opens no other."""
        return re.sub(r"<turn\|>\n(?=<\|tool_call>|<\|channel>)", "", prompt)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        yield from cursor.take_spaced("call:")
        name = yield from cursor.word(NAME)
        closer = "}" if (yield from cursor.expect("{", "(")) == "{" else ")"
        log.begin(name)
        yield from read_members(cursor, log.write, closer, has_keys=True)
        log.end()
        yield from cursor.expect(_CLOSER)

    def write(self, calls: Sequence[PastCall]) -> str:
        return "".join(
            f"{_OPENER}call:{call.name}{_NOTATION.write(keywords_of(call))}{_CLOSER}"
            for call in calls
        )

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        calls = (
            f"{literal(f'call:{name}')} {ValueRules(rules, _NOTATION, schema).value(schema)}"
            for name, schema in tools.items()
        )
        return f"{rules.one_of(calls)} {rules.text(_CLOSER)}"
