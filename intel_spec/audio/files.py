"""Reads the sound of an audio or video file as mono samples at a model's rate."""

import io
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from intel_spec.audio.parts import Part, is_cut_short_wav, split_joined
from intel_spec.audio.recording import Recording, Samples, Spooled
from intel_spec.errors import UsageError, open_input, summarize

logger = logging.getLogger(__name__)

MAX_HOURS = 4
_BLOCK_FRAMES = 1 << 16
_PADDING_SECONDS = 0.1  # that a codec may add to fill its last frame
_FORMATS = "Give a whole WAV, FLAC, MP3, OGG, M4A, MP4, WebM or AAC file."
# Bare runs of frames, which have tags between them and may begin or end anywhere.
_BROADCAST = ("mp3", "aac", "mpegts", "mpeg")
_CONTAINERS = (
    *("wav", "w64", "aiff", "au", "caf", "flac", "ogg", "mov", "matroska", "avi", "asf", "flv"),
    *("amr", "nistsphere", "voc", "ircam"),
)
# An upload must not make FFmpeg open anything else. No format here is a playlist, and FFmpeg has no
# protocol named "none". An empty list would allow them all.
_OPTIONS = {"format_whitelist": ",".join(_BROADCAST + _CONTAINERS), "protocol_whitelist": "none"}


def read_audio(file: Path, rate: int) -> Recording:
    with open_input(file) as handle:
        return decode_audio(handle, str(file), rate)


def decode_audio(stream: BinaryIO, name: str, rate: int, max_hours: float = MAX_HOURS) -> Recording:
    """The format is told by the contents, whatever the name says."""
    try:
        import av
    except ImportError:
        raise UsageError("Reading audio needs intel-spec's audio extra. Install it.") from None
    if not (size := stream.seek(0, io.SEEK_END)):
        raise UsageError(f"{name} is empty. {_FORMATS}")
    reader = _Reader(name, rate, max_hours)
    try:
        reader.check_stated_length(Part(stream, 0, size))  # before the search for seams reads it
        recording = Spooled(
            block for part in split_joined(stream, size) for block in reader.read(part)
        )
    except av.FFmpegError as error:
        reason = error.strerror or summarize(error)
        raise UsageError(f"{name} is damaged or no audio ({reason}). {_FORMATS}") from None
    blocks = (recording[at : at + _BLOCK_FRAMES] for at in range(0, len(recording), _BLOCK_FRAMES))
    if not len(recording) or not all(np.isfinite(block).all() for block in blocks):
        raise UsageError(f"{name} holds no sound that can be read. {_FORMATS}")
    return recording


class _Reader:
    """Decodes the parts of one file, and holds their total length to the limit."""

    def __init__(self, name: str, rate: int, max_hours: float) -> None:
        self._name, self._rate, self._max_hours = name, rate, max_hours
        self._seconds = 0.0

    def check_stated_length(self, part: Part) -> None:
        import av

        try:
            container = _open(part)
        except av.error.PatchWelcomeError:  # joined Ogg files that differ open only one by one
            return
        with container:
            track = self._track(container)
            if (stated := _stated_seconds(container, track)) is not None:
                self._check_length(stated)
            elif (container.duration or 0) / av.time_base > self._max_hours * 3600:
                # That is a guess from the first frames. Counting is far quicker than decoding.
                ticks = (packet.duration or 0 for packet in container.demux(track))
                for total in itertools.accumulate(ticks):
                    self._check_length(total * float(track.time_base))

    def read(self, part: Part) -> Iterator[Samples]:
        if is_cut_short_wav(part):
            raise UsageError(f"{self._name} is damaged: it ends before its header says. {_FORMATS}")
        with _open(part) as container:
            track = self._track(container)
            if (count := len(container.streams.audio)) > 1:
                logger.warning("%s has %d sound tracks. Its main one is read.", self._name, count)
            if delay := _delay(container, track):  # so that subtitles keep time with the picture
                self._advance(delay)
                yield np.zeros(round(delay * self._rate), np.float32)
            start, stated = self._seconds, _stated_seconds(container, track) or 0
            self._check_length(start + stated)
            count, latest = 0, list[Samples]()  # the last two blocks may end in padding
            for block in _as_mono(self._frames(container, track, part.size), self._rate):
                count, latest = count + len(block), [*latest, block]
                if len(latest) > 2:
                    yield latest.pop(0)
        if self._seconds - start < 0.9 * stated - _PADDING_SECONDS:
            logger.warning("%s ends early, after %.0f s.", self._name, self._seconds)
        excess = count - round(stated * self._rate)
        if stated and 0 < excess < _PADDING_SECONDS * self._rate:
            latest = [np.concatenate(latest)[:-excess]]
        yield from latest

    def _frames(self, container: Any, track: Any, size: int) -> Iterator[Any]:
        import av

        skipped, reached = 0, 0
        for packet in container.demux(track):
            reached = max(reached, (packet.pos or 0) + packet.size)
            try:
                frames = packet.decode()
            except av.FFmpegError:
                if container.format.name not in _BROADCAST:
                    raise
                skipped += packet.size
                continue
            for frame in frames:
                self._advance(frame.samples / frame.rate)
                yield frame
        if len(container.streams) == 1 and size - reached > max(size // 10, 4096):
            skipped += size - reached  # more than an index takes: a file of another kind, perhaps
        if skipped > 2048:  # more than a tag and the frame after it
            logger.warning("Skipped %d kB of %s that are not sound.", skipped // 1000, self._name)

    def _track(self, container: Any) -> Any:
        if (track := container.streams.best("audio")) is None:
            raise UsageError(f"{self._name} holds no sound that can be read. {_FORMATS}")
        return track

    def _advance(self, seconds: float) -> None:
        self._seconds += seconds
        self._check_length(self._seconds)

    def _check_length(self, seconds: float) -> None:
        if seconds > self._max_hours * 3600:
            raise UsageError(f"{self._name} is over the limit of {self._max_hours:g} h. Split it.")


def _open(part: Part) -> Any:
    import av

    part.seek(0)
    return av.open(part, "r", container_options=_OPTIONS, metadata_errors="ignore")


def _stated_seconds(container: Any, track: Any) -> float | None:
    """The length that a header gives. There is none where FFmpeg only estimates it."""
    kind = container.format.name
    if kind in _BROADCAST and not (kind == "mp3" and track.start_time):  # set by a LAME header
        return None
    if track.duration:
        return float(track.duration * track.time_base)
    return container.duration / 1e6 if container.duration else None


def _delay(container: Any, track: Any) -> float:
    """The seconds of a video that pass before its sound begins."""
    videos = [v for v in container.streams.video if not v.disposition & v.disposition.attached_pic]
    pictures = [v.start_time * v.time_base for v in videos if v.start_time is not None]
    if not pictures or track.start_time is None:
        return 0.0
    return max(0.0, float(track.start_time * track.time_base - min(pictures)))


def _as_mono(frames: Iterable[Any], rate: int) -> Iterator[Samples]:
    """The channels are averaged here, since FFmpeg's own mix drops some and changes the level."""
    import av

    for _, alike in itertools.groupby(frames, lambda f: (f.rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=_BLOCK_FRAMES)
        for frame in itertools.chain(alike, [None]):
            for block in resampler.resample(frame):
                yield block.to_ndarray().reshape(block.samples, -1).mean(axis=1, dtype=np.float32)
