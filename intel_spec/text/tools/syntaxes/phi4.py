"""Phi-4-mini: <|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>, or functools[...]."""

from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.json_calls import call_rule, list_rule, read_calls, write_calls
from intel_spec.text.tools.rules import Rules
from intel_spec.text.tools.syntax import Schemas, Syntax

_OPENER, _CLOSER = "<|tool_call|>", "<|/tool_call|>"


class Phi4(Syntax):
    """This syntax has a JSON list of calls, whose markers may be missing."""

    signs = ("<|/tool|>",)
    openers, unmarked, closers = (_OPENER,), ("[", "functools["), (_CLOSER,)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        yield from cursor.take("functools")
        yield from read_calls(cursor, log)
        yield from cursor.take_spaced(_CLOSER)

    def write(self, calls: Sequence[PastCall]) -> str:
        return _OPENER + write_calls(calls) + _CLOSER

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        return f"{list_rule(call_rule(rules, tools), many)} ({rules.text(_CLOSER)})?"
