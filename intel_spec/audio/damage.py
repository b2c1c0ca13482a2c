"""Finds where a container shows that sound is lost. FFmpeg reads past most such places in silence.

A container is a chain of units, each of which states its length. The chain of a whole file leads
exactly to its end, even if the file was written to a pipe and has no length of its own.
"""

import enum
import re
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from intel_spec.audio.frames import frame_length, stated_frames
from intel_spec.audio.parts import Part

_HEAD = 64  # bytes that tell a unit's length
SLACK = 512  # bytes at the end that may be anything, such as a line break or a rare tag
_LONGEST_FRAME = 8192
_MOST_UNITS = 4_000_000  # twice as many as a film of four hours has
_UNKNOWN_LENGTH = 0x7F000000  # what was written to a pipe claims about 2 or 4 GB
_NAME = re.compile(rb"[ -~]{4}")
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Damage(enum.Enum):
    """Damage is a way in which a file loses sound. Its value ends the warning about it."""

    CUT = "is cut short after {:.1f} s"
    HOLE = "is damaged at {:.1f} s, so that some of its sound is lost"
    # Some recorders never mark the end, so this alone proves no loss.
    OPEN_END = "has no mark at its end, so it may be cut short after {:.1f} s"


class Flaw(NamedTuple):
    """A flaw is the first damage in a container, with its place."""

    kind: Damage
    position: int  # in bytes


class _Chain:
    """Each format's chain says how long its units are."""

    start = 0
    _end = 0  # the furthest that a unit of other units states

    def __init__(self, part: Part) -> None:
        self._part = part

    def step(self, at: int, head: bytes) -> int | Damage:
        """Gives the bytes up to the next unit, or what is wrong with this one."""
        raise NotImplementedError

    def ending(self) -> Damage | None:
        return Damage.CUT if self._end > self._part.size else None

    def first_flaw(self) -> Flaw | None:
        at, size = self.start, self._part.size
        for _ in range(_MOST_UNITS):
            if at >= size:
                break
            head = self._part.read_at(at, _HEAD)
            step = self._tag_length(at, head) or self.step(at, head)
            if step is Damage.HOLE and size - at <= SLACK:
                break
            if isinstance(step, Damage):
                return Flaw(step, at)
            at += step
        else:
            return None
        return Flaw(kind, size) if (kind := self.ending()) else None

    def _within(self, at: int, length: int) -> int | Damage:
        return length if at + length <= self._part.size else Damage.CUT

    def _tag_length(self, at: int, head: bytes) -> int:
        """Taggers add these to any file, and joining files leaves them in the middle."""
        if re.match(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", head, re.DOTALL):
            length = sum(byte << 7 * n for n, byte in enumerate(head[9:5:-1]))
            length += 20 if head[5] & 0x10 else 10
            padded = self._part.read_at(at + length, _LONGEST_FRAME)
            return length + len(padded) - len(padded.lstrip(b"\0"))
        if head.startswith(b"APETAGEX"):
            return 32 + int.from_bytes(head[12:16], "little")
        if head.startswith(b"LYRICSBEGIN"):
            end = re.search(rb"LYRICS(200|END)", self._part.read_at(at, 1 << 16))
            return end.end() if end else 0
        return 128 if head.startswith(b"TAG") else 0


class _Frames(_Chain):
    """MP3 and AAC. The first frame of an MP3 may say how many follow."""

    _has_begun, _owed = False, 0

    def step(self, at: int, head: bytes) -> int | Damage:
        if not self._has_begun:
            self._has_begun = True
            if (skipped := self._first_frame(at)) != 0:
                return skipped
        if not (length := frame_length(head)):
            is_torn_header = len(head) < 6 and head[0] == 0xFF
            return Damage.CUT if is_torn_header else Damage.HOLE
        self._owed -= 1
        if count := stated_frames(head[:length]):
            if self.ending():
                return Damage.HOLE
            self._owed = count
        is_last_owed = self._owed == 0  # which some encoders leave unfinished
        return length if is_last_owed else self._within(at, length)

    def ending(self) -> Damage | None:
        return Damage.CUT if self._owed > 1 else None  # some count the first frame too

    def _first_frame(self, at: int) -> int | Damage:
        """The recording of a broadcast begins anywhere."""
        data = self._part.read_at(at, 3 * _LONGEST_FRAME)
        for found in re.finditer(rb"\xff", data[:_LONGEST_FRAME]):
            first = found.start()
            second = first + frame_length(data[first : first + 6])
            if first < second and (second >= len(data) or frame_length(data[second : second + 6])):
                return first
        return Damage.HOLE


class _Ogg(_Chain):
    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self._next_pages: dict[int, int | None] = {}  # of each track that has not ended

    def step(self, at: int, head: bytes) -> int | Damage:
        if not b"OggS".startswith(head[:4]):
            return Damage.HOLE
        if len(head) < 27:
            return Damage.CUT
        flags, time, track, number, checksum, count = struct.unpack_from("<5xBqIIIB", head)
        length = 27 + count + sum(self._part.read_at(at + 27, count))
        if len(page := self._part.read_at(at, length)) < length:
            return Damage.CUT
        is_in_turn = self._next_pages.pop(track, None) in (None, number)
        if not flags & 4:  # a broadcast goes on from its headers, of time 0, to any page
            self._next_pages[track] = number + 1 if time else None
        return length if is_in_turn and checksum == _ogg_checksum(page) else Damage.HOLE

    def ending(self) -> Damage | None:
        return Damage.OPEN_END if self._next_pages else None


def _ogg_checksum(page: bytes) -> int:
    """It is zlib's with the bits in reverse, and neither end inverted."""
    blanked = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    return int(f"{zlib.crc32(blanked, 0xFFFFFFFF) ^ 0xFFFFFFFF:032b}"[::-1], 2)


class _Matroska(_Chain):
    _PARENTS = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"  # the segment, and a cluster

    def step(self, at: int, head: bytes) -> int | Damage:
        if (name := 9 - head[0].bit_length()) > 4:
            return Damage.HOLE
        if len(head) <= name:
            return Damage.CUT
        if (width := 9 - head[name].bit_length()) > 8:
            return Damage.HOLE
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[name : name + width]) & unknown
        if head[:name] not in self._PARENTS:
            return self._within(at, name + width + length)
        if length != unknown:
            self._end = max(self._end, at + name + width + length)
        return name + width


class _Mp4(_Chain):
    def step(self, at: int, head: bytes) -> int | Damage:
        length = int.from_bytes(head[:4])
        length = int.from_bytes(head[8:16]) if length == 1 else length or self._part.size - at
        return self._within(at, length) if _NAME.match(head, 4) and length >= 8 else Damage.HOLE


class _Riff(_Chain):
    """WAV, AVI and AIFF. The length of the whole is often wrong, and is not needed."""

    start = 12

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self._length = struct.Struct(">I" if part.read_at(0, 4) in (b"FORM", b"RIFX") else "<I")
        self._long_length = 0

    def step(self, at: int, head: bytes) -> int | Damage:
        if len(head) < 8 or not _NAME.match(head):
            return Damage.HOLE
        [length], is_samples = self._length.unpack_from(head, 4), head[:4] in (b"data", b"SSND")
        if head[:4] in (b"LIST", b"RIFF") and head[8:12] in (b"movi", b"AVIX"):
            self._end = at + 8 + length if length < _UNKNOWN_LENGTH else 0
            return 12
        if head.startswith(b"ds64"):  # RF64 has the length of its samples here
            self._long_length = int.from_bytes(head[16:24], "little")
        if is_samples and self._long_length:
            length = self._long_length
        elif is_samples and not 0 < length < _UNKNOWN_LENGTH:
            return self._part.size - at
        if at + 8 + length > self._part.size + 1:
            return Damage.CUT if is_samples or head[:2].isdigit() else Damage.HOLE
        is_padded = length % 2 and not _NAME.match(self._part.read_at(at + 8 + length, 4))
        return int(8 + length + is_padded)


class _Wave64(_Chain):
    start = 40

    def step(self, at: int, head: bytes) -> int | Damage:
        if not _NAME.match(head) or len(head) < 24:
            return Damage.HOLE
        if not 24 < (length := int.from_bytes(head[16:24], "little")) < 1 << 62:
            return self._part.size - at
        return Damage.CUT if at + length > self._part.size + 7 else length + -length % 8


class _Caf(_Chain):
    start = 8

    def step(self, at: int, head: bytes) -> int | Damage:
        if not _NAME.match(head):
            return Damage.HOLE
        length = int.from_bytes(head[4:12], signed=True)
        return self._part.size - at if length < 0 else self._within(at, 12 + length)


class _ProgramStream(_Chain):
    def step(self, at: int, head: bytes) -> int | Damage:
        if head.startswith(bytes(3)):  # padding
            return len(head) - len(head.lstrip(b"\0")) - 2
        if len(head) < 14 or not head.startswith(b"\0\0\1"):
            return Damage.HOLE
        if head[3] == 0xBA:
            return 14 + (head[13] & 7) if head[4] >> 6 == 1 else 12
        return 4 if head[3] == 0xB9 else self._within(at, 6 + int.from_bytes(head[4:6]))


class _TransportStream(_Chain):
    """Its packets are all of one size, and its clock shows the holes. So only the end is read."""

    def step(self, at: int, head: bytes) -> int | Damage:
        return self._part.size - at

    def ending(self) -> Damage | None:
        tail = self._part.read_at(max(0, self._part.size - 2048), 2048)
        last = re.search(rb"G(?:(?:.{187}G){7,}|(?:.{191}G){7,})", tail, re.DOTALL)
        return Damage.CUT if last and len(tail) - last.end() < 187 else None


CHAINS: dict[str, Callable[[Part], _Chain]] = {  # by FFmpeg's names
    **dict.fromkeys(("mp3", "aac"), _Frames),
    **dict.fromkeys(("wav", "avi", "aiff"), _Riff),
    "ogg": _Ogg,
    "matroska": _Matroska,
    "mov": _Mp4,
    "w64": _Wave64,
    "caf": _Caf,
    "mpeg": _ProgramStream,
    "mpegts": _TransportStream,
}


def first_flaw(part: Part, format_name: str) -> Flaw | None:
    return CHAINS[format_name](part).first_flaw() if format_name in CHAINS else None
