"""Reads a sound file as mono samples at a model's rate."""

import logging
import os
import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import UsageError, open_input, summarize

logger = logging.getLogger(__name__)

MAX_HOURS = 4
_BLOCK_FRAMES = 1 << 16
_FORMATS = "Give a whole WAV, FLAC, MP3 or OGG file."

Samples = NDArray[np.float32]


def read_audio(file: Path, rate: int) -> Samples:
    with open_input(file) as handle:
        return decode_audio(handle, str(file), rate)


def decode_audio(stream: BinaryIO, name: str, rate: int, max_hours: float = MAX_HOURS) -> Samples:
    """By its contents, whatever its name says."""
    try:
        import soundfile
        import soxr
    except ImportError:
        raise UsageError("Reading audio needs intel-spec's audio extra. Install it.") from None
    if not stream.seek(0, os.SEEK_END):
        raise UsageError(f"{name} is empty. {_FORMATS}")
    stream.seek(0)
    blocks, frames = [], 0
    try:
        with soundfile.SoundFile(stream) as sound:
            sound.seekable = lambda: False  # or it seeks after each block, which makes MP3 click
            if _is_cut_short(sound.extra_info):
                raise UsageError(f"{name} is damaged: it ends before its header says. {_FORMATS}")
            most = max_hours * 3600 * sound.samplerate
            resampler = soxr.ResampleStream(sound.samplerate, rate, 1)
            while len(block := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                # A stream that was written to a pipe does not know its length.
                if (frames := frames + len(block)) > most or most < sound.frames < 2**31:
                    raise UsageError(f"{name} is over the limit of {max_hours:g} h. Split it.")
                blocks.append(resampler.resample_chunk(block.mean(axis=1)))
            blocks.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
            if frames < 0.9 * sound.frames < 2**31:  # an MP3's length may be only a guess
                logger.warning("%s ends early, after %.0f s.", name, frames / sound.samplerate)
    except RuntimeError as error:
        reason = getattr(error, "error_string", None) or summarize(error)
        raise UsageError(
            f"{name} is damaged or no audio ({reason.rstrip('.')}). {_FORMATS}"
        ) from None
    samples: Samples = np.concatenate(blocks)
    if not len(samples) or not np.isfinite(samples).all():
        raise UsageError(f"{name} holds no sound that can be read. {_FORMATS}")
    return samples


def _is_cut_short(log: str) -> bool:
    """By libsndfile's log. A WAV that was written to a pipe claims 2 or 4 GB, and is whole."""
    found = re.search(r"^data : (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    return bool(found and int(found[2]) + 1 < int(found[1]) < 0x7FFF0000)
