"""Gives each word to a speaker, and cuts a transcript's segments where the speaker changes."""

import importlib.util
import itertools
import string
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from intel_spec.audio.recording import Recording
from intel_spec.audio.transcript import Segment, Word
from intel_spec.errors import UsageError


class Turn(NamedTuple):
    """A turn is the seconds in which one speaker talks."""

    start: float
    end: float
    speaker: Hashable


FindTurns = Callable[[Recording, int | None], list[Turn]]  # takes the number of speakers, if known


def load_turn_finder(pipeline: str | None) -> FindTurns:
    if pipeline:
        from intel_spec.audio.speakers.pyannote import PyannoteTurns

        return PyannoteTurns(pipeline)
    for module in "silero_vad", "resemblyzer", "scipy":
        if not importlib.util.find_spec(module):
            raise UsageError(f"Speakers need {module}. Install intel-spec's diarize extra.")
    from intel_spec.audio.speakers.clustering import ClusteredTurns

    return ClusteredTurns()


def label_speakers(segments: Sequence[Segment], turns: Sequence[Turn]) -> list[Segment]:
    """Speakers are lettered in the order in which they first speak."""
    turns = turns or [Turn(0, 0, None)]
    starts, ends = np.array([turn[:2] for turn in turns]).T
    letters: dict[Hashable, str] = {}

    def speaker_of(word: Word | Segment) -> str:
        # Where no turn overlaps it, the least negative overlap is the nearest turn's.
        overlaps = np.minimum(ends, word.end) - np.maximum(starts, word.start)
        return letters.setdefault(turns[int(overlaps.argmax())].speaker, _letter(len(letters)))

    labelled = []
    for segment in segments:
        runs = [(who, list(run)) for who, run in itertools.groupby(segment.words or (), speaker_of)]
        if len(runs) < 2:
            labelled.append(replace(segment, speaker=runs[0][0] if runs else speaker_of(segment)))
            continue
        for who, words in runs:
            text = "".join(word.text for word in words)
            labelled.append(Segment(words[0].start, words[-1].end, text, who, words))
    return labelled


def _letter(number: int) -> str:
    return string.ascii_uppercase[number : number + 1] or str(number + 1)
