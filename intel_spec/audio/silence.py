"""Takes the silence out of a recording, because Whisper invents words for it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from intel_spec.audio.recording import Excerpts, Recording, Samples

_FRAMES_PER_SECOND, _BLOCK_FRAMES = 10, 200
_BAND_EDGES_HZ = 200, 600, 1500, 4000
_FAINT = 1e-4  # a power of -40 dB of full scale
_INAUDIBLE = 1e-9  # -90 dB, the last bit of 16
_SWELL = 4  # 6 dB. Speech rises by more within each second, however quiet it is. Noise does not.
_SHORTEST_PAUSE, _MARGIN = 20, 3  # frames
_TIMESTAMP_ERROR = 1.0  # seconds by which Whisper may be off


@dataclass(frozen=True)
class Sound:
    """A recording without its long silences, and the way back to the recording's own times."""

    samples: Recording
    spans: list[tuple[float, float]]  # the seconds of the recording that were kept
    last_silence: float | None = None  # the second of `samples` from which only silence follows

    def is_in_last_silence(self, second: float) -> bool:
        """Whisper may give the margin at the end a window of its own, and then invents words."""
        return self.last_silence is not None and second >= self.last_silence

    def locate(self, start: float, end: float) -> tuple[float, float]:
        """Gives the times in the recording of a stretch of `samples`."""
        pieces, offset = [], 0.0
        for first, last in self.spans:
            low, high = max(start - offset, 0), min(end - offset, last - first)
            if low <= high:
                pieces.append((first + low, first + high))
            offset += last - first
        if not pieces:
            return self.spans[-1][1], self.spans[-1][1]
        # A subtitle that barely reaches over a cut must not stay up through the whole silence.
        least = min(_TIMESTAMP_ERROR, max(high - low for low, high in pieces))
        pieces = [(low, high) for low, high in pieces if high - low >= least]
        return pieces[0][0], pieces[-1][1]


def keep_all(samples: Recording, rate: int) -> Sound:
    return Sound(samples, [(0.0, len(samples) / rate)])


def remove_silence(samples: Recording, rate: int) -> Sound:
    frame = rate // _FRAMES_PER_SECOND
    heard = np.flatnonzero(~_silent_frames(samples, rate, frame))
    if not len(heard):
        return Sound(samples[:0], [])
    runs = np.split(heard, np.flatnonzero(np.diff(heard) > _SHORTEST_PAUSE) + 1)
    ranges = [
        (
            max(int(run[0]) - _MARGIN, 0) * frame,
            min((int(run[-1]) + 1 + _MARGIN) * frame, len(samples)),
        )
        for run in runs
    ]
    kept = Excerpts(samples, ranges)
    margin = ranges[-1][1] - (int(heard[-1]) + 1) * frame
    spans = [(start / rate, end / rate) for start, end in ranges]
    return Sound(kept, spans, (len(kept) - margin) / rate if margin >= frame else None)


def is_steady_throughout(samples: Recording, rate: int) -> bool:
    """So is the noise of a fan or a road, however loud, but also speech that drowns in it."""
    return bool(_silent_frames(samples, rate, rate // _FRAMES_PER_SECOND, np.inf).all())


def _silent_frames(
    samples: Recording, rate: int, frame: int, faint: float = _FAINT
) -> NDArray[np.bool_]:
    """A frame is silent if it lies in a second that is both faint and steady."""
    if len(samples) < frame:
        samples = np.resize(samples[:], frame)
    measures = [(each.var(axis=1), _band_powers(each, rate)) for each in _blocks(samples, frame)]
    powers, bands = map(np.concatenate, zip(*measures, strict=True))
    is_faint, bands = powers < faint, bands + _INAUDIBLE
    width = min(_FRAMES_PER_SECOND, len(bands))
    seconds = sliding_window_view(bands, width, axis=0)
    is_steady = (seconds.max(axis=2) < _SWELL * np.quantile(seconds, 0.1, axis=2)).all(axis=1)
    is_still = is_steady & sliding_window_view(is_faint, width).all(axis=1)
    silent = np.convolve(is_still, np.ones(width)) > 0
    # One faint frame alone is a tick, or a step in the level of the noise.
    around = np.pad(silent, 1, constant_values=True)
    result: NDArray[np.bool_] = silent | (around[:-2] & around[2:] & is_faint)
    return result


def _blocks(samples: Recording, frame: int) -> Iterator[Samples]:
    """Yields some whole frames at a time, since hours of them would take gigabytes."""
    end, size = len(samples) // frame * frame, _BLOCK_FRAMES * frame
    return (samples[at : min(at + size, end)].reshape(-1, frame) for at in range(0, end, size))


def _band_powers(frames: Samples, rate: int) -> NDArray[np.float64]:
    size = frames.shape[1]
    window = np.hanning(size)
    power = np.abs(np.fft.rfft(frames * window)) ** 2 * 2 / (size * (window**2).sum())
    edges = [hertz * size // rate for hertz in _BAND_EDGES_HZ]
    return np.add.reduceat(power, edges, axis=1)[:, :-1]
