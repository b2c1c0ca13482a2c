"""Cuts a recording into the windows that Whisper hears, at pauses, so that each stands alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from intel_spec.audio.recording import Recording, Samples

_SEARCHED_SECONDS = 5  # at the end of a full window. A longer search would waste the encoder's work
_FRAMES_PER_SECOND, _PAUSE_FRAMES = 50, 12


@dataclass(frozen=True)
class Window:
    """A window is as much of a recording as Whisper hears at once."""

    start: int  # its first sample's place in the recording
    samples: Samples


def cut_windows(recording: Recording, rate: int, size: int) -> Iterator[Window]:
    start = 0
    while len(recording) - start > size:
        samples = recording[start : start + size]
        length = size - _SEARCHED_SECONDS * rate
        length += _quietest(samples[length:], rate // _FRAMES_PER_SECOND)
        yield Window(start, samples[:length])
        start += length
    yield Window(start, recording[start:])


def _quietest(samples: Samples, frame: int) -> int:
    """Gives the middle of the quietest stretch, and of equals the last."""
    powers = np.convolve(samples.reshape(-1, frame).var(axis=1), np.ones(_PAUSE_FRAMES), "valid")
    return (len(powers) - 1 - int(powers[::-1].argmin()) + _PAUSE_FRAMES // 2) * frame
