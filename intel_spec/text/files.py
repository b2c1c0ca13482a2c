"""Reads text files as people really save them."""

import codecs
import re
from pathlib import Path
from typing import BinaryIO

from intel_spec.errors import UsageError, open_input
from intel_spec.progress import say

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
# chardet takes a terminal's colours and DOS's end mark for signs of a binary file.
_CONTROLS_AS_SPACES = bytes.maketrans(bytes(range(0x1A, 0x20)), b" " * 6)
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19]")
_MULTIBYTE_UTF8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


def read_text(file: Path, max_bytes: int) -> str:
    """With every line ending as a line feed, and no byte order marks."""
    with open_input(file) as handle:
        return read_stream(handle, str(file), max_bytes)


def read_stream(stream: BinaryIO, file: str, max_bytes: int) -> str:
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise UsageError(f"{file} is over the limit of {max_bytes >> 20} MiB. Give a part of it.")
    text = _decode(file, data)
    lines = re.sub(r"\r\r?\n|\r", "\n", text).removesuffix("\x1a")  # DOS marks a file's end
    return re.sub(r"(?m)^\ufeff+", "", lines)  # joined files have a mark at each seam


def _decode(file: str, data: bytes) -> str:
    import chardet

    # Repeated, because chardet needs some length, and forgives a broken character at the very end.
    sample = data.translate(_CONTROLS_AS_SPACES) * (16 if len(data) < 16 else 2)
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)
    encoding = codecs.lookup(found["encoding"] or "utf-8").name
    if control := _BINARY.search(data.decode(encoding, errors="replace")):
        line = control.string.count("\n", 0, control.start()) + 1
        raise UsageError(
            f"{file} is not a text file: line {line} holds the control code {ord(control[0])}. "
            "Unpack it, or save it as UTF-8 text."
        )
    try:
        if encoding == "cp1252" and _MULTIBYTE_UTF8.search(data):
            data.decode("utf-8")  # raises at the damage, where a code page would garble the rest
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        wanted = "utf-8" if encoding == "cp1252" else error.encoding
        line = error.object[: error.start].decode(wanted, errors="replace").count("\n") + 1
        raise UsageError(
            f"{file}, line {line}: not valid {wanted.upper()} text. Save the file as UTF-8."
        ) from None
    if encoding == "cp1252" and not data.isascii():
        say(f"{file} is not UTF-8, so it is read as Windows-1252.")
    return text
