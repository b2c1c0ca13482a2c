"""Decodes a track past its damage, and notes the second at which sound is first lost."""

import math
from collections.abc import Iterator
from typing import Any

from intel_spec.audio.damage import CHAINS, SLACK, Damage, first_flaw
from intel_spec.audio.frames import frame_length
from intel_spec.audio.parts import Part

_JITTER_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 600  # a longer leap is a new clock
_INDEX_BYTES = 4096
# The leap of the clock that shows a loss. In other formats it may be a pause of the recorder.
_GAPLESS = {"flac": 0.001, **dict.fromkeys(("mpegts", "mpeg", "asf"), _JITTER_SECONDS)}
# The length in other headers may be the picture's, or count the codec's padding.
_EXACT_LENGTH = ("flac", "wav", "aiff", "au", "nistsphere")


class Losses:
    """This watches the decoding of one part of a file."""

    def __init__(self, part: Part, format_name: str, streams: int) -> None:
        self._format, self._size, self._is_alone = format_name, part.size, streams == 1
        self._flaw = first_flaw(part, format_name)
        self._hole = self._flaw.position if self._flaw and self._flaw.kind is Damage.HOLE else None
        self._seconds, self._reached = 0.0, 0
        self._lost_at: float | None = None

    def decode(self, packets: Iterator[Any]) -> Iterator[tuple[float, Any]]:
        """Yields each frame, and the seconds that are missing before it."""
        clock = None
        for frame in self._frames(packets):
            pause = 0.0
            if clock is not None and frame.time is not None:
                leap = frame.time - clock
                if leap > _GAPLESS.get(self._format, math.inf):
                    self._note_loss()
                pause = leap if _JITTER_SECONDS < leap < _LONGEST_PAUSE_SECONDS else 0.0
            length = frame.samples / frame.rate
            begins = clock if frame.time is None else frame.time
            clock = None if begins is None else begins + length
            self._seconds += pause + length
            yield pause, frame

    def first(self, stated_seconds: float) -> tuple[Damage, float] | None:
        """Ask once everything is decoded."""
        kind = self._flaw.kind if self._flaw else None
        if self._lost_at is not None and self._lost_at < self._seconds - _JITTER_SECONDS:
            return Damage.HOLE, self._lost_at
        if kind in (None, Damage.OPEN_END):
            if self._lost_at is not None or self._is_short_of(stated_seconds):
                kind = Damage.CUT
            elif self._has_unread_rest():
                kind = Damage.HOLE
        return (kind, self._seconds) if kind else None

    def _frames(self, packets: Iterator[Any]) -> Iterator[Any]:
        import av

        try:
            for packet in packets:
                if self._hole is not None and (packet.pos or 0) >= self._hole:
                    self._note_loss()
                self._reached = max(self._reached, (packet.pos or 0) + packet.size)
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    if self._held_sound(packet):
                        self._note_loss()
                    continue
                yield from frames
                if self._format == "flac" and packet.size > _raw_bytes(frames) + _INDEX_BYTES:
                    self._note_loss()  # FFmpeg adds whatever is not FLAC to the frame before it
        except av.FFmpegError:
            if not self._seconds:
                raise
            if self._size - self._reached > SLACK:
                self._note_loss()

    def _held_sound(self, packet: Any) -> bool:
        if not packet.size:
            return False
        if self._format in ("mp3", "aac"):  # the decoder is handed their tags too
            return bool(frame_length(bytes(packet)) == packet.size)
        return bool(self._seconds) or self._format not in ("mpegts", "mpeg")  # they begin anywhere

    def _note_loss(self) -> None:
        if self._lost_at is None:
            self._lost_at = self._seconds

    def _is_short_of(self, stated: float) -> bool:
        if self._format in _EXACT_LENGTH:
            return self._seconds < stated - _JITTER_SECONDS
        return self._is_alone and self._format == "flv" and self._seconds < stated - 0.5

    def _has_unread_rest(self) -> bool:
        """More than an index takes is a file of another kind, perhaps."""
        is_much = self._size - self._reached > max(self._size // 10, _INDEX_BYTES)
        return is_much and self._is_alone and self._format not in CHAINS


def _raw_bytes(frames: list[Any]) -> int:
    return sum(each.samples * each.layout.nb_channels * each.format.bytes for each in frames)
