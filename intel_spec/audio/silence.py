"""Takes the silence out of a recording, because Whisper invents words for it."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from intel_spec.audio.files import Samples

_FRAMES_PER_SECOND = 10
_BAND_EDGES_HZ = 200, 600, 1500, 4000
_FAINT = 1e-4  # a power of -40 dB of full scale
_INAUDIBLE = 1e-9  # -90 dB, the last bit of 16
_SWELL = 4  # 6 dB. Speech rises by more within each second, however quiet it is. Noise does not.
_SHORTEST_PAUSE, _MARGIN = 20, 3  # frames
_TIMESTAMP_ERROR = 1.0  # seconds by which Whisper may be off


@dataclass(frozen=True)
class Sound:
    """A recording without its long silences, and the way back to the recording's own times."""

    samples: Samples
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


def remove_silence(samples: Samples, rate: int) -> Sound:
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
    kept = np.concatenate([samples[start:end] for start, end in ranges])
    margin = ranges[-1][1] - (int(heard[-1]) + 1) * frame
    spans = [(start / rate, end / rate) for start, end in ranges]
    return Sound(kept, spans, (len(kept) - margin) / rate if margin >= frame else None)


def _silent_frames(samples: Samples, rate: int, frame: int) -> NDArray[np.bool_]:
    """A frame is silent if it lies in a second that is both faint and steady."""
    if len(samples) < frame:
        samples = np.resize(samples, frame)
    frames = samples[: len(samples) // frame * frame].reshape(-1, frame)
    is_faint = np.concatenate([block.var(axis=1) < _FAINT for block in _blocks(frames)])
    bands = np.concatenate([_band_powers(block, rate) for block in _blocks(frames)]) + _INAUDIBLE
    width = min(_FRAMES_PER_SECOND, len(frames))
    seconds = sliding_window_view(bands, width, axis=0)
    is_steady = (seconds.max(axis=2) < _SWELL * np.quantile(seconds, 0.1, axis=2)).all(axis=1)
    is_still = is_steady & sliding_window_view(is_faint, width).all(axis=1)
    silent = np.convolve(is_still, np.ones(width)) > 0
    # One faint frame alone is a tick, or a step in the level of the noise.
    around = np.pad(silent, 1, constant_values=True)
    result: NDArray[np.bool_] = silent | (around[:-2] & around[2:] & is_faint)
    return result


def _blocks(frames: Samples) -> list[Samples]:
    """Hours of frames at once would take gigabytes."""
    return np.array_split(frames, len(frames) // 1000 + 1)


def _band_powers(frames: Samples, rate: int) -> NDArray[np.float64]:
    size = frames.shape[1]
    window = np.hanning(size)
    power = np.abs(np.fft.rfft(frames * window)) ** 2 * 2 / (size * (window**2).sum())
    edges = [hertz * size // rate for hertz in _BAND_EDGES_HZ]
    return np.add.reduceat(power, edges, axis=1)[:, :-1]
