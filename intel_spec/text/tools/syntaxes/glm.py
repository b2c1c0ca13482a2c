"""GLM: <tool_call>f<arg_key>key</arg_key><arg_value>text</arg_value></tool_call>"""

from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax
from intel_spec.text.tools.syntaxes.hermes import CLOSER, OPENER
from intel_spec.text.tools.tagged import Tags

_TAGS = Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>")


class Glm(Syntax):
    """This syntax has the function's bare name, and then a pair of tags for each argument."""

    signs = OPENER, _TAGS.opener
    openers, closers, ends = (OPENER,), (CLOSER,), ("<|observation|>",)
    inner_markers = _TAGS.opener, "</arg_key>", "<arg_value>", _TAGS.closer

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        name = yield from cursor.word(NAME)
        after = cursor.at
        yield from cursor.expect(_TAGS.opener, CLOSER)  # or any word after the tag would be a call
        cursor.at = after
        yield from _TAGS.read(cursor, log, name, CLOSER)

    def write(self, calls: Sequence[PastCall]) -> str:
        return "".join(f"{OPENER}{call.name}{_TAGS.write(call)}{CLOSER}" for call in calls)

    def write_thought(self, text: str) -> str:
        return text.strip().join(self.thinking)

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        calls = (f"{literal(name)} {_TAGS.rule(rules, each)}" for name, each in tools.items())
        return f"{rules.one_of(calls)} {rules.text(CLOSER)}"
