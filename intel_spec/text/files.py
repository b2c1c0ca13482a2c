"""Reads text files as people really save them."""

import codecs
import re
from pathlib import Path
from typing import BinaryIO

from intel_spec.errors import UsageError, open_input
from intel_spec.progress import say

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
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
    if _BINARY.search(text):
        raise UsageError(f"{file} is not a text file. Unpack it, or save it as UTF-8 text.")
    lines = re.sub(r"\r\r?\n|\r", "\n", text).removesuffix("\x1a")  # DOS marks a file's end
    return re.sub(r"(?m)^\ufeff+", "", lines)  # joined files have a mark at each seam


def _decode(file: str, data: bytes) -> str:
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    encoding = marked or _guess_unmarked(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and not marked and not _MULTIBYTE_UTF8.search(data):
            text = data.decode("cp1252", errors="replace")
            if not _BINARY.search(text):
                say(f"{file} is not UTF-8, so it is read as Windows-1252.")
            return text
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise UsageError(
            f"{file}, line {line}: not valid {encoding.upper()} text. Save the file as UTF-8."
        ) from None


def _guess_unmarked(data: bytes) -> str:
    """In UTF-16, every other byte of Latin text is zero."""
    even, odd = data[0:200:2].count(0), data[1:200:2].count(0)
    if max(even, odd) * 4 <= len(data[:200]):
        return "utf-8"
    return "utf-16-be" if even > odd else "utf-16-le"
