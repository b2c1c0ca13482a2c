"""Calls that are JSON objects with a name and arguments, as several syntaxes have them."""

from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Emit, MalformedError, Read
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.literals import read_key, read_string, read_value, to_json
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.syntax import Schemas

_ARGUMENTS = "arguments", "parameters"


def read_calls(cursor: Cursor, log: CallLog) -> Read[None]:
    """Reads one call, or a list of them."""
    if (yield from cursor.expect("{", "[")) == "{":
        return (yield from _read_call(cursor, log))
    while True:
        yield from cursor.expect("{")
        yield from _read_call(cursor, log)
        if (yield from cursor.expect(",", "]")) == "]":
            return None


def write_calls(calls: Sequence[PastCall]) -> str:
    return to_json([{"name": call.name, "arguments": call.arguments} for call in calls])


def call_rule(rules: Rules, tools: Schemas, key: str = "arguments", more: str = "") -> str:
    """The brace stands alone, so that an answer in JSON may begin with it as well."""
    calls = (
        f"""{literal(f'{to_json(name)}, "{key}": ')} {rules.json(schema)}"""
        for name, schema in tools.items()
    )
    return rules.rule(rf'"{{" "\"name\"" ": " {rules.one_of(calls)} {more} "}}"')


def list_rule(call: str, many: bool) -> str:
    return f'"[" {call} (", " {call})* "]"' if many else f'"[" {call} "]"'


def _read_call(cursor: Cursor, log: CallLog) -> Read[None]:
    is_named = has_arguments = False
    early: list[str] = []  # arguments that come before the name
    while True:
        key = yield from read_key(cursor)
        if key == "name" and not is_named:
            name: list[str] = []
            yield from read_string(cursor, (yield from cursor.expect('"', "'")), name.append)
            log.begin("".join(name))
            log.write("".join(early))
            is_named = True
        elif key in _ARGUMENTS and not has_arguments:
            yield from _read_arguments(cursor, log.write if is_named else early.append)
            has_arguments = True
        elif log.is_unmarked and key not in ("type", "id"):
            raise MalformedError
        else:
            yield from read_value(cursor, lambda _: None)
        if (yield from cursor.expect(",", "}")) == "}":
            break
    if not is_named:
        raise MalformedError
    log.end()


def _read_arguments(cursor: Cursor, emit: Emit) -> Read[None]:
    """Some models put the JSON into a string, as OpenAI's API does."""
    if (yield from cursor.take_spaced('"')):
        yield from read_string(cursor, '"', emit)
    else:
        yield from read_value(cursor, emit)
