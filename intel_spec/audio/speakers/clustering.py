"""Tells speakers apart by clustering the voices of short moments."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import cut_tree, linkage

from intel_spec.audio.recording import Recording
from intel_spec.audio.speakers.activity import VoiceActivity
from intel_spec.audio.speakers.labels import RATE, Turn
from intel_spec.audio.speakers.voices import MOMENT, VoiceEncoder, Voices, unit
from intel_spec.audio.wishes import MAX_SPEAKERS

Labels = NDArray[np.intp]

_STEP, _BATCH = RATE // 2, 32
_MOST_CLUSTERED = 2000  # moments, since the cost grows with the square. The rest join the nearest
# The cosine of two clusters' means, above which they are one speaker. Among Piper's voices it
# reaches 0.70 for two speakers, and falls to 0.79 for two short parts of one.
_SAME_VOICE = 0.77
_LEAST_MOMENTS = 4  # of a speaker that is not asked for


class ClusteredTurns:
    def __init__(self) -> None:
        self._activity, self._encoder = VoiceActivity(), VoiceEncoder()

    def __call__(self, recording: Recording, speakers: int | None) -> list[Turn]:
        steps = [step for each in self._activity.ranges(recording) for step in _steps(*each)]
        if not steps:
            return []
        voices = np.concatenate(
            [
                self._encoder.encode([recording[heard] for _, heard in steps[at : at + _BATCH]])
                for at in range(0, len(steps), _BATCH)
            ]
        )
        means = find_speakers(voices[:: math.ceil(len(voices) / _MOST_CLUSTERED)], speakers)
        turns: list[Turn] = []
        for (own, _), who in zip(steps, (voices @ means.T).argmax(axis=1).tolist(), strict=True):
            goes_on = turns and turns[-1][1:] == (own.start / RATE, who)
            turns.append(
                Turn(turns.pop().start if goes_on else own.start / RATE, own.stop / RATE, who)
            )
        return turns


def find_speakers(voices: Voices, count: int | None) -> Voices:
    """Gives the mean voice of each. It takes as many as stay unlike each other, if not told."""
    if len(voices) < 2:
        return voices
    tree, most = linkage(voices, "ward"), min(len(voices), count or MAX_SPEAKERS)
    cuts = cut_tree(tree, range(1, most + 1)).T
    best = _means(voices, cuts[-1 if count else 0])
    for labels in () if count else cuts[1:]:
        means = _means(voices, labels)[np.bincount(labels) >= _LEAST_MOMENTS]
        if np.triu(means @ means.T, 1).max(initial=0) > _SAME_VOICE:
            break
        best = means if len(means) > len(best) else best
    return best


def _means(voices: Voices, labels: Labels) -> Voices:
    return unit(np.stack([voices[labels == each].mean(axis=0) for each in np.unique(labels)]))


def _steps(start: int, end: int) -> Iterator[tuple[slice, slice]]:
    """Yields each step of a stretch of speech, and the moment around it within that stretch."""
    edges = np.linspace(start, end, max(1, round((end - start) / _STEP)) + 1).astype(int).tolist()
    for first, last in itertools.pairwise(edges):
        begin = max(start, min((first + last - MOMENT) // 2, end - MOMENT))
        yield slice(first, last), slice(begin, min(end, begin + MOMENT))
