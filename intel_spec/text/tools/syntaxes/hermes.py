"""Hermes, Qwen and SmolLM: <tool_call>{"name": "f", "arguments": {}}</tool_call>, or a list."""

from collections.abc import Sequence
from typing import Self

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.tokenizer import Tokenizer
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.json_calls import call_rule, list_rule, read_calls, write_calls
from intel_spec.text.tools.literals import to_json
from intel_spec.text.tools.rules import SPACE, Rules
from intel_spec.text.tools.syntax import Schemas, Syntax

OPENER, CLOSER = "<tool_call>", "</tool_call>"


class Hermes(Syntax):
    """This syntax has JSON between tags, and is taught to models that have no other."""

    openers, closers = (OPENER,), (CLOSER,)
    _is_taught = True

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        syntax, template = cls(), tokenizer.template
        is_known = OPENER in tokenizer.added or (template and template.mentions(OPENER))
        syntax._is_taught = not is_known
        return syntax

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        """Models also put a fence of Markdown between the tags, or several calls."""
        is_fenced = yield from cursor.take_spaced("```json", "```")
        while True:
            yield from read_calls(cursor, log)
            yield from cursor.take_spaced(",")
            yield from cursor.skip_space()
            if not (yield from cursor.peek("{")):
                break
        if is_fenced:
            yield from cursor.take("```")
        yield from cursor.expect(CLOSER)

    def write(self, calls: Sequence[PastCall]) -> str:
        """A model that knows the tags gives each call its own. SmolLM2 was trained on a list."""
        if self._is_taught:
            return OPENER + write_calls(calls) + CLOSER
        objects = (to_json({"name": call.name, "arguments": call.arguments}) for call in calls)
        return "\n".join(f"{OPENER}\n{each}\n{CLOSER}" for each in objects)

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        call = call_rule(rules, tools)
        return f"{SPACE} ({call} | {list_rule(call, many)}) {SPACE} {rules.text(CLOSER)}"
