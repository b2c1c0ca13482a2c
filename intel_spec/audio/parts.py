"""Finds where a sound file really ends, which FFmpeg does not report.

Given files that were joined with `cat`, FFmpeg reads only the first of most formats, in silence.
"""

import io
import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO

_CHUNK, _OVERLAP = 1 << 22, 64
# How a file begins, after so many bytes of anything. MP3 and AAC need no cutting apart.
_OPENINGS = [
    (re.compile(pattern, re.DOTALL), offset)
    for pattern, offset in (
        (rb"RIFF....(?:WAVE|AVI )", 0),
        (rb"RF64....WAVE", 0),
        (rb"riff\x2e\x91\xcf\x11", 0),
        (rb"FORM....AIF[FC]", 0),
        (rb"caff\0\x01\0\0", 0),
        (rb"fLaC[\0\x80]\0\0\x22", 0),
        (rb"OggS\0\x02\0{8}", 0),
        (rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86", 0),
        (rb"ftyp(?<=\0\0\0.ftyp)", 4),
    )
]
_OGG_HEADER_BYTES = 512  # each track of one Ogg file has such an opening, close behind the last


class Part:
    """A part is a range of a stream, read as a file. It has no name for FFmpeg to guess from."""

    def __init__(self, stream: BinaryIO, start: int, end: int) -> None:
        self._stream, self._start, self._position = stream, start, 0
        self.size = end - start

    def read(self, count: int) -> bytes:
        data = self.read_at(self._position, count)
        self._position += len(data)
        return data

    def read_at(self, position: int, count: int) -> bytes:
        if position >= self.size:
            return b""
        self._stream.seek(self._start + position)
        return self._stream.read(min(count, self.size - position))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position


def split_joined(stream: BinaryIO, size: int) -> Iterator[Part]:
    """Cuts a stream wherever a file of its first one's format begins."""
    for start, end in itertools.pairwise(itertools.chain([0], _seams(stream, size), [size])):
        yield Part(stream, start, end)


def _seams(stream: BinaryIO, size: int) -> Iterator[int]:
    stream.seek(0)
    head, latest = stream.read(_OVERLAP), 0
    closest = _OGG_HEADER_BYTES if head.startswith(b"OggS") else 0
    for opening, offset in _OPENINGS:
        if not opening.match(head, offset):
            continue
        for position in range(0, size, _CHUNK):
            stream.seek(position)
            for found in opening.finditer(stream.read(_CHUNK + _OVERLAP)):
                if (seam := position + found.start() - offset) > latest + closest:
                    yield seam
                latest = max(latest, seam)
