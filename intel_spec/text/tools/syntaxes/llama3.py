"""Llama 3.1 and later: {"name": "f", "parameters": {}}, at the start or after <|python_tag|>."""

from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.json_calls import call_rule, read_calls
from intel_spec.text.tools.literals import to_json
from intel_spec.text.tools.rules import Rules
from intel_spec.text.tools.syntax import Schemas, Syntax


class Llama3(Syntax):
    """This syntax has bare JSON objects, with semicolons between them."""

    signs = "<|start_header_id|>", "ipython", '"parameters"'
    openers, unmarked, ends = ("<|python_tag|>",), ("{",), ("<|eom_id|>",)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        while True:
            yield from read_calls(cursor, log)
            yield from cursor.take_spaced(";")
            yield from cursor.skip_space()
            if not (yield from cursor.peek("{")):
                return

    def write(self, calls: Sequence[PastCall]) -> str:
        return "; ".join(to_json({"name": c.name, "parameters": c.arguments}) for c in calls)

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        call = call_rule(rules, tools, "parameters")
        return f'{call} ("; " {call})*' if many else call
