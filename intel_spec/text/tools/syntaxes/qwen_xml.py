"""Qwen3-Coder and Qwen3.5: <tool_call><function=f><parameter=key>text</parameter>..."""

import re
from collections.abc import Sequence
from functools import partial

from intel_spec.text.cursor import Cursor, Emit, MalformedError, Read
from intel_spec.text.tools.calls import CallLog, Json, PastCall
from intel_spec.text.tools.json_calls import read_calls
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax
from intel_spec.text.tools.syntaxes.hermes import CLOSER, OPENER
from intel_spec.text.tools.tagged import Arguments, Tags

_FUNCTION, _PARAMETER, _FUNCTION_END = "<function=", "<parameter=", "</function>"
_PARAMETERS = _PARAMETER, "<parameter name="
_LABEL = re.compile(r"[^<>\n]*")
_VALUE_END = "</parameter>"
_END = f"\n{_VALUE_END}"
# A value has no escapes, and its closer may be missing. So each of these only may be its end.
_ENDS = _END, _VALUE_END, f"\n{_PARAMETER}", f"\n{_FUNCTION_END}", f"\n{CLOSER}"
_TAGS = Tags(_PARAMETER, ">\n", _END, "\n")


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
    arguments = Arguments(cursor, log, name)
    awaited = set(arguments.properties)
    while (yield from cursor.expect(*_PARAMETERS, _FUNCTION_END)) != _FUNCTION_END:
        awaited.discard(key := (yield from _read_label(cursor)))
        yield from cursor.take("\n")
        yield from arguments.read(key, _ENDS, partial(_read_text, cursor, awaited))
    arguments.end()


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


def _write_call(call: PastCall) -> str:
    return f"{OPENER}\n<function={call.name}>\n{_TAGS.write(call)}</function>\n{CLOSER}"


def _function_rule(rules: Rules, name: str, root: Json) -> str:
    return literal(f"\n<function={name}>\n") + f" {_TAGS.rule(rules, root)}"
