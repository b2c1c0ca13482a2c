"""Reads a GGUF file's header. The gguf package's reader would believe any count in it."""

import struct
from collections import Counter
from dataclasses import dataclass
from typing import Any

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from intel_spec.kernels.arithmetic import Bytes
from intel_spec.models.storage.bundle import Json

MAX_BYTES = 64 << 20
MAX_VALUES = 1 << 22  # in all arrays. A vocabulary of 262,144 tokens needs a third of them
MAX_ENTRIES = MAX_TENSORS = 1 << 16
_MAX_DIMENSIONS = 4
_CODES = {
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FLOAT32": "f",
    "FLOAT64": "d",
    "BOOL": "?",
}
_LENGTH = struct.Struct("<Q")


class CutShortError(ValueError):
    """The bytes end within the header."""


@dataclass(frozen=True)
class Place:
    """A place says what a tensor is, and where it begins after the header."""

    name: str
    code: int  # of its type
    shape: tuple[int, ...]  # with the rows first
    begin: int


def read_header(file: Bytes) -> tuple[Json, list[Place], int]:
    """Gives the metadata, the tensors' places and the header's size, or raises ValueError."""
    reader = _Reader(file)
    magic, version, tensors, entries = reader.unpack("4sIQQ")
    if magic != b"GGUF" or version not in (2, 3):
        raise ValueError("is not that of GGUF 2 or 3, in little-endian order")
    _limit(tensors, MAX_TENSORS, "tensors")
    _limit(entries, MAX_ENTRIES, "entries")
    try:
        pairs = [(reader.name("key"), reader.value()) for _ in range(entries)]
        places = [reader.place() for _ in range(tensors)]
    except ValueError as fault:
        raise type(fault)(f"{fault}, {reader.where}") from None
    for names in (name for name, _ in pairs), (each.name for each in places):
        for name, count in Counter(names).most_common(1):
            if count > 1:
                raise ValueError(f"holds {name[:100]} twice")
    metadata = dict(pairs)
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError("has a general.alignment that is no power of two")
    return metadata, places, reader.at + -reader.at % alignment


class _Reader:
    def __init__(self, file: Bytes) -> None:
        self.at = self._values = 0
        self._file, self.where = file.data, "at its first name"

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def name(self, kind: str) -> str:
        [name] = self._texts(1)
        self.where = f"at or after the {kind} {name[:100]!r}"
        return name

    def value(self) -> Any:
        if (kind := self._kind()) != "ARRAY":
            return self._items(kind, 1)[0]
        if (kind := self._kind()) == "ARRAY":
            raise ValueError("holds an array of arrays")
        [count] = self.unpack("Q")
        self._values += count
        _limit(self._values, MAX_VALUES, "values in its arrays")
        return self._items(kind, count)

    def place(self) -> Place:
        name, [rank] = self.name("tensor"), self.unpack("I")
        _limit(rank, _MAX_DIMENSIONS, "dimensions for a tensor")
        *sizes, code, begin = self.unpack(f"{rank}QIQ")
        return Place(name, code, tuple(reversed(sizes)), begin)

    def _kind(self) -> str:
        if (code := self.unpack("I")[0]) > max(GGUFValueType):
            raise ValueError(f"holds a value of the unknown type {code}")
        return str(GGUFValueType(code).name)

    def _items(self, kind: str, count: int) -> list[Any]:
        if kind == "STRING":
            return self._texts(count)
        return list(self.unpack(f"{count}{_CODES[kind]}"))

    def _texts(self, count: int) -> list[str]:
        """A vocabulary has most of a million, so the bounds are checked without a call."""
        file, end, texts, length_at = self._file, self.at, [], _LENGTH.unpack_from
        last = min(len(file), MAX_BYTES)
        try:
            for _ in range(count):
                start = end = end + 8
                if end > last or (end := start + length_at(file, start - 8)[0]) > last:
                    break
                texts.append(str(file[start:end], "utf-8"))
        except UnicodeDecodeError:
            raise ValueError("holds a text that is not UTF-8") from None
        self._take(end - self.at)
        return texts

    def _take(self, size: int) -> memoryview:
        start, self.at = self.at, self.at + size
        if self.at > len(self._file):
            raise CutShortError("runs past the end of the file")
        if self.at > MAX_BYTES:
            raise ValueError(f"is over {MAX_BYTES >> 20} MiB, which is the limit")
        return self._file[start : self.at]


def _limit(count: int, most: int, things: str) -> None:
    if count > most:
        raise ValueError(f"claims over {most:,} {things}, which is the limit")
