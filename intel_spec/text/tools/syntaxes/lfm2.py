"""LFM2: <|tool_call_start|>[f(key="text")]<|tool_call_end|>, as Python would call them."""

from collections.abc import Sequence
from typing import Self

from intel_spec.text.cursor import Cursor, Read
from intel_spec.text.tokenizer import Tokenizer
from intel_spec.text.tools.calls import CallLog, Json, PastCall
from intel_spec.text.tools.json_calls import list_rule, read_calls
from intel_spec.text.tools.literals import read_members
from intel_spec.text.tools.notation import Notation, ValueRules
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax, keywords_of

_OPENER, _CLOSER = "<|tool_call_start|>", "<|tool_call_end|>"
_NOTATION = Notation({True: "True", False: "False", None: "None"}, ", ", ": ")


class Lfm2(Syntax):
    """This syntax has a list of Python calls."""

    signs = (_OPENER,)
    openers, closers = (_OPENER,), (_CLOSER,)

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        """Most of its templates leave the calls to the model, and never name their markers."""
        return cls() if _OPENER in tokenizer.added else super().of(tokenizer)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        yield from cursor.skip_space()
        if (yield from cursor.peek("[{", "{")):  # as it writes when a prompt asks for JSON
            yield from read_calls(cursor, log)
        else:
            yield from cursor.take("[")
            while True:
                name = yield from cursor.word(NAME)
                yield from cursor.expect("(")
                log.begin(name)
                yield from read_members(cursor, log.write, ")", has_keys=True)
                log.end()
                if (yield from cursor.take_spaced(",", "]")) != ",":
                    break
        yield from cursor.expect(_CLOSER)

    def write(self, calls: Sequence[PastCall]) -> str:
        return f"{_OPENER}[{', '.join(map(_write_call, calls))}]{_CLOSER}"

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        call = rules.one_of(_call_rule(rules, *each) for each in tools.items())
        return f"{list_rule(call, many)} {rules.text(_CLOSER)}"


def _write_call(call: PastCall) -> str:
    keywords = (f"{key}={_NOTATION.write(value)}" for key, value in keywords_of(call).items())
    return f"{call.name}({', '.join(keywords)})"


def _call_rule(rules: Rules, name: str, schema: Json) -> str:
    values = ValueRules(rules, _NOTATION, schema)
    keywords = rules.members(schema, lambda k, v: f"{literal(f'{k}=')} {values.value(v)}", ", ")
    return f'{literal(f"{name}(")} {keywords} ")"'
