"""Hermes, Qwen and SmolLM: <tool_call>{"name": "f", "arguments": {}}</tool_call>, or a list."""

from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.json_calls import call_rule, list_rule, read_calls, write_calls
from intel_spec.text.tools.rules import SPACE, Rules
from intel_spec.text.tools.syntax import Schemas, Syntax

OPENER, CLOSER = "<tool_call>", "</tool_call>"


class Hermes(Syntax):
    """This syntax has JSON between tags, and is taught to models that have no other."""

    openers, inner_markers = (OPENER,), (CLOSER,)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        yield from read_calls(cursor, log)
        yield from cursor.expect(CLOSER)

    def write(self, calls: Sequence[PastCall]) -> str:
        return OPENER + write_calls(calls) + CLOSER

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        call = call_rule(rules, tools)
        return f"{SPACE} ({call} | {list_rule(call, many)}) {SPACE} {rules.text(CLOSER)}"
