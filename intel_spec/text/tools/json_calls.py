"""Calls that are JSON objects with a name and arguments, as several syntaxes have them."""

from collections.abc import Sequence

from intel_spec.text.cursor import Cursor, Emit, MalformedError, Read
from intel_spec.text.tools.calls import CallLog, Json, PastCall
from intel_spec.text.tools.literals import read_key, read_string, read_value, to_json
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.syntax import Schemas

_ARGUMENTS = "arguments", "parameters", "args"
_LABELS = "type", "id"


def read_calls(cursor: Cursor, log: CallLog) -> Read[None]:
    """Reads one call, or a list of them."""
    if (yield from cursor.expect("{", "[")) == "{":
        return (yield from _read_call(cursor, log))
    while True:
        yield from cursor.expect("{")
        yield from _read_call(cursor, log)
        if (yield from cursor.expect(",", "]")) == "]" or (yield from cursor.take_spaced("]")):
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


def read_arguments(cursor: Cursor, emit: Emit) -> Read[None]:
    """Some models put the JSON into a string, as OpenAI's API does."""
    if (yield from cursor.take_spaced('"')):
        yield from read_string(cursor, '"', emit)
    elif not (yield from cursor.take("null", "None")):
        yield from read_value(cursor, emit)


def _read_call(cursor: Cursor, log: CallLog) -> Read[None]:
    """The call is whole once its name and its arguments are, whatever becomes of the rest."""
    name: list[str] | None = None
    early: list[str] | None = None  # arguments that come before the name
    beside: list[str] = []  # arguments that stand beside the name, with no object of their own
    is_whole = False
    while True:
        key = yield from read_key(cursor)
        if is_whole or (key in _LABELS and log.is_unmarked):
            yield from read_value(cursor, lambda _: None, depth=1)
        elif key == "name" and name is None:
            quote, name = (yield from cursor.expect('"', "'")), []
            yield from read_string(cursor, quote, name.append)
            if early is not None:
                _log_whole(log, "".join(name), "".join(early))
                is_whole = True
        elif key in _ARGUMENTS and name is None:
            early = list[str]()
            yield from read_arguments(cursor, early.append)
        elif key in _ARGUMENTS and name is not None:
            log.begin("".join(name))
            yield from read_arguments(cursor, log.write)
            log.end()
            is_whole = True
        elif log.is_unmarked:
            raise MalformedError
        else:
            yield from read_value(cursor, (value := list[str]()).append, depth=1)
            if _is_argument(key, log.schemas.get("".join(name or ()), {})):
                beside.append(f"{to_json(key)}: {''.join(value)}")
        if (yield from cursor.expect(",", "}")) == "}" or (yield from cursor.take_spaced("}")):
            break
    if name is None:
        raise MalformedError
    if not is_whole:
        _log_whole(log, "".join(name), f"{{{', '.join(beside)}}}")


def _is_argument(key: str, schema: Json) -> bool:
    properties = schema.get("properties")
    return key not in _LABELS or (isinstance(properties, dict) and key in properties)


def _log_whole(log: CallLog, name: str, arguments: str) -> None:
    log.begin(name)
    log.write(arguments)
    log.end()
