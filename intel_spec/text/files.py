"""Reads text files as people really save them."""

import re
from pathlib import Path
from typing import BinaryIO

from intel_spec.errors import UsageError, open_input
from intel_spec.progress import say

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")  # not a terminal's colours, nor DOS's end mark
# What UTF-8 with a bad byte looks like in Windows-1252: "Ã©" for "é", and "â€" for a dash.
_GARBLED = re.compile(r"[ÂÃÐÑ][\xa1-\xaa\xac-\xba\xbc-\xbf]|â€|ï»¿")
_CURE = "Unpack it, or save it as UTF-8 text."


def read_text(file: Path, max_bytes: int) -> str:
    with open_input(file) as handle:
        return read_stream(handle, str(file), max_bytes)


def read_stream(stream: BinaryIO, name: str, max_bytes: int) -> str:
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise UsageError(f"{name} is over the limit of {max_bytes >> 20} MiB. Give a part of it.")
    return _as_text(data, name)


def _as_text(data: bytes, name: str) -> str:
    """Gives every line ending as a line feed, and no byte order marks."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    is_code_page = found["encoding"] == "Windows-1252" and not data.isascii()
    try:
        text = data.decode(found["encoding"] or "utf-8")  # it names none for much colour in a log
        if is_code_page and _GARBLED.search(text):
            data.decode("utf-8")  # raises at the damage
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{name}, line {line}: not valid UTF-8, UTF-16, UTF-32 or Windows-1252 text. {_CURE}"
        ) from None
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise UsageError(
            f"{name} is not a text file: line {line} holds the control code {ord(control[0])}. "
            + _CURE
        )
    if is_code_page:
        say(f"{name} is not UTF-8, so it is read as Windows-1252.")
    lines = re.sub(r"\r\r?\n|\r", "\n", text).removesuffix("\x1a")  # DOS marks a file's end
    return re.sub(r"(?m)^\ufeff+", "", lines)  # joined files have a mark at each seam
