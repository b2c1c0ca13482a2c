"""Turns a value into JSON as it is read, whether it is written as JSON, as Python or as Gemma's."""

import json
import re

from intel_spec.text.cursor import Cursor, Emit, MalformedError, Read

GEMMA_QUOTE = '<|"|>'
_QUOTES = '"', "'", GEMMA_QUOTE
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORD, _KEY = re.compile(r"[\w.+-]*"), re.compile(r"[^:=,(){}\[\]\n<]*")
_UNQUOTED = re.compile(r"""[^:=,(){}\[\]\n"'<]*""")
_HEX = re.compile(r"[0-9a-fA-F]*")
_ESCAPED = dict(zip("nrtbf\\/\"'", "\n\r\t\b\f\\/\"'", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_DEEPEST = 64


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def in_string(emit: Emit) -> Emit:
    """Makes an emitter for the inside of a JSON string."""
    return lambda text: emit(to_json(text)[1:-1])


def read_value(cursor: Cursor, emit: Emit, depth: int = 0, is_loose: bool = True) -> Read[None]:
    """If it `is_loose`, a string within a list or an object may lack its quotes."""
    if depth > _DEEPEST:
        raise MalformedError
    opener = yield from cursor.take_spaced(*_QUOTES, *_CLOSERS)
    if opener in _QUOTES:
        emit('"')
        yield from read_string(cursor, opener, in_string(emit))
        emit('"')
    elif opener:
        yield from read_members(cursor, emit, _CLOSERS[opener], opener == "{", depth, is_loose)
    else:
        start, may_be_text = cursor.at, is_loose and depth > 0
        word = (yield from cursor.word(_UNQUOTED if may_be_text else _WORD)).rstrip()
        if _SCALAR.fullmatch(scalar := _CONSTANTS.get(word, word)):
            emit(scalar)
        elif may_be_text:
            emit(to_json(word))
        else:
            cursor.at = start
            raise MalformedError


def read_members(
    cursor: Cursor, emit: Emit, closer: str, has_keys: bool, depth: int = 0, is_loose: bool = True
) -> Read[None]:
    """Reads the rest of an object or a list, or a function's keyword arguments."""
    emit("{" if has_keys else "[")
    separator = ""
    while not (yield from cursor.take_spaced(closer)):
        emit(separator)
        if has_keys:
            emit(to_json((yield from read_key(cursor))) + ": ")
        yield from read_value(cursor, emit, depth + 1, is_loose)
        if (yield from cursor.expect(",", closer)) == closer:
            break
        separator = ", "
    emit("}" if has_keys else "]")


def read_key(cursor: Cursor) -> Read[str]:
    """What turns out to be no key is left unread."""
    start, parts = cursor.at, list[str]()
    try:
        if quote := (yield from cursor.take_spaced(*_QUOTES)):
            yield from read_string(cursor, quote, parts.append)
        else:
            parts.append((yield from cursor.word(_KEY)).rstrip())
        yield from cursor.expect(":", "=")
    except MalformedError:
        cursor.at = start
        raise
    return "".join(parts)


def read_string(cursor: Cursor, quote: str, emit: Emit) -> Read[None]:
    """Reads what follows the opening quote. Gemma's has no escapes."""
    markers = [quote] if quote == GEMMA_QUOTE else [quote, "\\"]
    while (yield from cursor.through(markers, emit)) != quote:
        letter = yield from cursor.take(*_ESCAPED, *_HEX_DIGITS)
        if letter in _HEX_DIGITS:
            emit((yield from _read_character(cursor, _HEX_DIGITS[letter])))
        else:  # models forget to double the backslash of a pattern or a path
            emit(_ESCAPED.get(letter, "\\"))


def as_value(text: str, is_loose: bool = False) -> str | None:
    """Gives the JSON of a text that is one value, and nothing else."""
    cursor, parts = Cursor(text + " ", is_whole=True), list[str]()
    try:
        next(read_value(cursor, parts.append, is_loose=is_loose), None)
    except MalformedError:
        return None
    return None if cursor.rest.strip() else "".join(parts)


def _read_character(cursor: Cursor, digits: int) -> Read[str]:
    code = yield from _read_number(cursor, digits)
    if 0xD800 <= code < 0xDC00:
        yield from cursor.expect("\\u")
        low = yield from _read_number(cursor, 4)
        if 0xDC00 <= low < 0xE000:
            code = 0x10000 + (code - 0xD800 << 10) + low - 0xDC00
    if 0xD800 <= code < 0xE000 or code > 0x10FFFF:  # half a character is no text
        raise MalformedError
    return chr(code)


def _read_number(cursor: Cursor, digits: int) -> Read[int]:
    start = cursor.at
    run = yield from cursor.word(_HEX)
    if len(run) < digits or not cursor.text.startswith(run, start):
        raise MalformedError
    cursor.at = start + digits
    return int(run[:digits], 16)
