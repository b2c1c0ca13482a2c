"""Reads the sound of an audio or video file as mono samples at a model's rate."""

import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from intel_spec.audio.damage import Damage
from intel_spec.audio.losses import Losses
from intel_spec.audio.parts import Part, split_joined
from intel_spec.audio.recording import Samples, Spooled
from intel_spec.errors import UsageError, open_input, summarize

MAX_HOURS = 4
_BLOCK_FRAMES = 1 << 16
_PADDING_SECONDS = 0.1  # that a codec may add to fill its last frame
_MOST_WARNINGS = 5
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


class Audio(Spooled):
    """This is a file's sound, with what its reader must be told."""

    warnings: tuple[str, ...] = ()
    is_incomplete = False  # the file shows that some of its sound is lost


def read_audio(file: Path, rate: int) -> Audio:
    with open_input(file) as handle:
        return decode_audio(handle, str(file), rate)


def decode_audio(stream: BinaryIO, name: str, rate: int, max_hours: float = MAX_HOURS) -> Audio:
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
        recording = Audio(
            block for part in split_joined(stream, size) for block in reader.read(part)
        )
    except av.FFmpegError as error:
        reason = error.strerror or summarize(error)
        raise UsageError(f"{name} is damaged or no audio ({reason}). {_FORMATS}") from None
    blocks = (recording[at : at + _BLOCK_FRAMES] for at in range(0, len(recording), _BLOCK_FRAMES))
    if not len(recording) or not all(np.isfinite(block).all() for block in blocks):
        raise UsageError(f"{name} holds no sound that can be read. {_FORMATS}")
    recording.warnings = tuple(reader.warnings)[:_MOST_WARNINGS]
    recording.is_incomplete = reader.is_incomplete
    return recording


class _Reader:
    """Decodes the parts of one file, and holds their total length to the limit."""

    def __init__(self, name: str, rate: int, max_hours: float) -> None:
        self._name, self._rate, self._max_hours = name, rate, max_hours
        self._seconds = 0.0
        self.warnings: list[str] = []
        self.is_incomplete = False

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
        with _open(part) as container:
            track = self._track(container)
            if (count := len(container.streams.audio)) > 1:
                self.warnings.append(
                    f"{self._name} has {count} sound tracks. Its main one is read."
                )
            if delay := _delay(container, track):  # so that subtitles keep time with the picture
                self._advance(delay)
                yield np.zeros(round(delay * self._rate), np.float32)
            start, stated = self._seconds, _stated_seconds(container, track) or 0
            self._check_length(start + stated)
            losses = Losses(part, container.format.name.partition(",")[0], len(container.streams))
            count, latest = 0, list[Samples]()  # the last two blocks may end in padding
            for block in _as_mono(self._frames(container, track, losses), self._rate):
                count, latest = count + len(block), [*latest, block]
                if len(latest) > 2:
                    yield latest.pop(0)
        if loss := losses.first(stated):
            kind, second = loss
            warning = f"{self._name} {kind.value.format(start + second)}."
            is_first_loss = kind is not Damage.OPEN_END and not self.is_incomplete
            self.warnings.insert(0 if is_first_loss else len(self.warnings), warning)
            self.is_incomplete |= is_first_loss
        excess = count - round(stated * self._rate)
        if stated and 0 < excess < _PADDING_SECONDS * self._rate:
            latest = [np.concatenate(latest)[:-excess]]
        yield from latest

    def _frames(self, container: Any, track: Any, losses: Losses) -> Iterator[Any]:
        for pause, frame in losses.decode(container.demux(track)):
            self._advance(pause + frame.samples / frame.rate)
            yield from _silence(pause, frame)  # so that what follows keeps its time
            yield frame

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


def _silence(seconds: float, like: Any) -> Iterator[Any]:
    import av

    for left in range(round(seconds * like.rate), 0, -_BLOCK_FRAMES):
        zeros = np.zeros((1, min(left, _BLOCK_FRAMES)), np.float32)
        frame = av.AudioFrame.from_ndarray(zeros, "flt", "mono")
        frame.rate = like.rate
        yield frame


def _as_mono(frames: Iterable[Any], rate: int) -> Iterator[Samples]:
    """The channels are averaged here, since FFmpeg's own mix drops some and changes the level."""
    import av

    for _, alike in itertools.groupby(frames, lambda f: (f.rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=_BLOCK_FRAMES)
        for frame in itertools.chain(alike, [None]):
            for block in resampler.resample(frame):
                yield block.to_ndarray().reshape(block.samples, -1).mean(axis=1, dtype=np.float32)
