"""Qwen3-Coder and Qwen3.5: <tool_call><function=f><parameter=key>text</parameter>...

A value has no quotes, so its type comes from the tool's schema.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from intel_spec.text.cursor import Cursor, CutOffError, Emit, MalformedError, Read
from intel_spec.text.tools.calls import CallLog, Json, PastCall
from intel_spec.text.tools.json_calls import read_calls
from intel_spec.text.tools.literals import as_value, in_string, to_json
from intel_spec.text.tools.notation import raw_string
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.schemas import alternatives, choices_of, type_of, types_of
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax, keywords_of
from intel_spec.text.tools.syntaxes.hermes import CLOSER, OPENER

_FUNCTION, _PARAMETER, _FUNCTION_END = "<function=", "<parameter=", "</function>"
_PARAMETERS = _PARAMETER, "<parameter name="
_LABEL = re.compile(r"[^<>\n]*")
_VALUE_END = "</parameter>"
_END = f"\n{_VALUE_END}"
# A value has no escapes, and its closer may be missing. So each of these only may be its end.
_ENDS = _END, _VALUE_END, f"\n{_PARAMETER}", f"\n{_FUNCTION_END}", f"\n{CLOSER}"
_NOTHING = [word + end for word in ("null", "None") for end in _ENDS]
_PLAIN_LIST = re.compile(r"""\[([^][{}"']+)\]""")


class QwenXml(Syntax):
    """This syntax has a tag for the function and one for each argument."""

    signs = OPENER, _FUNCTION, _PARAMETER
    openers, closers, bare_starts = (OPENER,), (CLOSER,), (_FUNCTION,)

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        yield from cursor.skip_space()
        is_json = yield from cursor.peek("{", "[")  # as its forebears wrote
        yield from (read_calls if is_json else _read_function)(cursor, log)
        yield from cursor.expect(CLOSER)

    def write(self, calls: Sequence[PastCall]) -> str:
        return "\n".join(map(_write_call, calls))

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        functions = rules.one_of(_function_rule(rules, *each) for each in tools.items())
        return f"{functions} " + rules.text(f"</function>\n{CLOSER}")


def _read_function(cursor: Cursor, log: CallLog) -> Read[None]:
    yield from cursor.expect(_FUNCTION, "<function name=")
    if not NAME.fullmatch(name := (yield from _read_label(cursor))):
        raise MalformedError
    if log.is_unmarked:  # or prose that names the tag would be a call
        yield from cursor.skip_space()
        if not (yield from cursor.peek(*_PARAMETERS, _FUNCTION_END)):
            raise MalformedError
    log.begin(name)
    root, separator = log.schemas.get(name, {}), "{"
    properties = found if isinstance(found := root.get("properties"), dict) else {}
    awaited = set(properties)
    while (yield from cursor.expect(*_PARAMETERS, _FUNCTION_END)) != _FUNCTION_END:
        awaited.discard(key := (yield from _read_label(cursor)))
        yield from cursor.take("\n")
        types, head = types_of(properties.get(key), root), f"{separator}{to_json(key)}: "
        is_null = "null" in types and (yield from cursor.peek(*_NOTHING))
        if types <= {"string", "null"} and not is_null:
            log.write(f'{head}"')
            yield from _read_text(cursor, awaited, in_string(log.write))
            log.write('"')
        else:
            start, parts = cursor.at, list[str]()
            try:
                yield from _read_text(cursor, awaited, parts.append)
            except CutOffError:
                cursor.at = start
                log.write(head)
                raise
            if not "".join(parts).strip() and types.isdisjoint({"string", ""}):
                continue  # models leave a tag empty to say that they give no value
            log.write(head + _typed("".join(parts), types))
        separator = ", "
    log.write("{}" if separator == "{" else "}")
    log.end()


def _read_label(cursor: Cursor) -> Read[str]:
    """Reads the name in a tag. Models put it in quotes, or forget the tag's end."""
    label = yield from cursor.word(_LABEL)
    yield from cursor.take(">")
    return label.strip().strip("\"'")


def _read_text(cursor: Cursor, awaited: set[str], emit: Emit) -> Read[None]:
    """Reads a value, and its closer if it has one."""
    while True:
        marker = yield from cursor.through(_ENDS, emit)
        after = cursor.at
        is_end = yield from _ends_value(cursor, marker, awaited)
        cursor.at = after
        if is_end:
            cursor.at -= 0 if marker.endswith(_VALUE_END) else len(marker)
            return
        emit(marker)


def _ends_value(cursor: Cursor, marker: str, awaited: set[str]) -> Read[bool]:
    """Tells from what follows a marker whether it is markup, or a part of the value."""
    if marker.endswith(_PARAMETER):
        return (yield from cursor.span(_LABEL)) in awaited
    if marker.endswith(_VALUE_END):
        yield from cursor.skip_space()
        if not cursor.rest or (yield from cursor.peek(*_PARAMETERS)):
            return True
        if not (yield from cursor.peek(_FUNCTION_END, CLOSER)):
            return False
    # The call seems to end here. It does not if the value's closer is still to come.
    return (yield from cursor.scan([OPENER, _FUNCTION, _VALUE_END], lambda _: None)) != _VALUE_END


def _typed(text: str, types: set[str]) -> str:
    is_nested = types <= {"array", "object", "null"}
    if (value := as_value(text, is_loose=is_nested)) is None:
        plain = _PLAIN_LIST.fullmatch(text.strip()) if is_nested else None
        return to_json([item.strip() for item in plain[1].split(",")] if plain else text)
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
