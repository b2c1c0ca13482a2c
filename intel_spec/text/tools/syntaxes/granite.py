"""Granite 3: <|tool_call|>[{"name": "f", "arguments": {}}]. Granite 4 writes as Hermes does."""

from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.json_calls import call_rule, list_rule, read_calls, write_calls
from intel_spec.text.tools.rules import Rules
from intel_spec.text.tools.syntax import Schemas, Syntax

_OPENER = "<|tool_call|>"


class Granite(Syntax):
    """This syntax has a JSON list of calls, with no closer."""

    signs = "<|start_of_role|>", _OPENER
    openers, unmarked = (_OPENER, "<tool_call>"), ("[",)
    closers = ("</tool_call>",)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        return read_calls(cursor, log)

    def write(self, calls: Sequence[PastCall]) -> str:
        return _OPENER + write_calls(calls)

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        return list_rule(call_rule(rules, tools), many)
