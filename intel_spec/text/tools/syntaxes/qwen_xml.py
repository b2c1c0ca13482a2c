"""Qwen3-Coder and Qwen3.5: <tool_call><function=f><parameter=key>text</parameter>...

A value has no quotes, so its type comes from the tool's schema.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from intel_spec.text.cursor import Cursor, Emit, Read
from intel_spec.text.tools.calls import CallLog, Json, PastCall
from intel_spec.text.tools.json_calls import read_calls
from intel_spec.text.tools.literals import as_value, in_string, read_value, to_json
from intel_spec.text.tools.notation import raw_string
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.schemas import alternatives, choices_of, type_of, types_of
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax, keywords_of
from intel_spec.text.tools.syntaxes.hermes import CLOSER, OPENER

_KEY = re.compile(r"[^>\n]*")
_END = "\n</parameter>"
_ENDS = _END, _END.lstrip()
_NOTHING = [word + end for word in ("null", "None") for end in _ENDS]


class QwenXml(Syntax):
    """This syntax has a tag for the function and one for each argument."""

    signs = OPENER, "<function=", "<parameter="
    openers, inner_markers = (OPENER,), (CLOSER,)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        yield from cursor.skip_space()
        is_json = yield from cursor.peek("{")  # as its forebears wrote
        yield from (read_calls if is_json else _read_function)(cursor, log)
        yield from cursor.expect(CLOSER)

    def write(self, calls: Sequence[PastCall]) -> str:
        return "\n".join(map(_write_call, calls))

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        functions = rules.one_of(_function_rule(rules, *each) for each in tools.items())
        return f"{functions} " + rules.text(f"</function>\n{CLOSER}")


def _read_function(cursor: Cursor, log: CallLog) -> Read[None]:
    yield from cursor.expect("<function=")
    name = yield from cursor.word(NAME)
    yield from cursor.expect(">")
    log.begin(name)
    root, separator = log.schemas.get(name, {}), "{"
    properties = found if isinstance(found := root.get("properties"), dict) else {}
    while (yield from cursor.expect("<parameter=", "</function>")) == "<parameter=":
        key = yield from cursor.word(_KEY)
        yield from cursor.expect(">")
        yield from cursor.take("\n")
        log.write(f"{separator}{to_json(key)}: ")
        yield from _read_parameter(cursor, types_of(properties.get(key), root), log.write)
        separator = ", "
    log.write("{}" if separator == "{" else "}")
    log.end()


def _read_parameter(cursor: Cursor, types: set[str], emit: Emit) -> Read[None]:
    if "null" in types and (yield from cursor.take(*_NOTHING)):
        emit("null")
    elif types <= {"string", "null"}:
        emit('"')
        yield from cursor.through(_ENDS, in_string(emit))
        emit('"')
    elif types <= {"array", "object", "null"} and (yield from cursor.peek("[", "{")):
        yield from read_value(cursor, emit)
        yield from cursor.expect(_ENDS[1])
    else:
        parts: list[str] = []
        yield from cursor.through(_ENDS, parts.append)
        emit(_typed("".join(parts), types))


def _typed(text: str, types: set[str]) -> str:
    if (value := as_value(text)) is None:
        return to_json(text)
    kind = type_of(json.loads(value, parse_int=lambda _: 0))
    fits = types & {"", kind, kind.replace("integer", "number")} or "string" not in types
    return value if fits and kind != "string" else to_json(text)


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _write_call(call: PastCall) -> str:
    parameters = (f"<parameter={k}>\n{_spell(v)}{_END}\n" for k, v in keywords_of(call).items())
    return f"{OPENER}\n<function={call.name}>\n{''.join(parameters)}</function>\n{CLOSER}"


def _function_rule(rules: Rules, name: str, root: Json) -> str:
    def value(schema: Json) -> str:
        choices = choices_of(schema)
        if choices is None and schema.get("type") == "boolean":
            choices = [True, False, "True", "False"]  # its templates write Python's
        if choices is not None:
            return rules.one_of(literal(_spell(each) + _END) for each in choices)
        if schema.get("type") == "string":
            return raw_string(rules, schema, _END)
        return f"{rules.json(schema, root)} {literal(_END)}"

    def parameter(key: str, schema: Any) -> str:
        plain = list(alternatives(schema, root))
        # Free text takes in every other spelling, and the lexer could not tell them apart.
        texts = [each for each in plain if each.get("type") == "string" and not choices_of(each)]
        is_free = len(texts) == 1 and texts[0].keys().isdisjoint({"pattern", "minLength"})
        values = rules.one_of(map(value, texts if is_free else plain))
        return literal(f"<parameter={key}>\n") + f' {values} "\\n"'

    return literal(f"\n<function={name}>\n") + f" {rules.members(root, parameter, '')}"
