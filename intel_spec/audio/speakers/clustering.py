"""Tells speakers apart by clustering the voices of short moments.

A telephone or a room makes all voices more alike, and noise makes each less like itself. So two
groups of moments are compared by how alike they are across, as a share of how alike each is within.
The constants were set with benchmarks/speakers.py, on other people than docs/speech.md measures.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import cut_tree, linkage

from intel_spec.audio.options import MAX_SPEAKERS, RATE
from intel_spec.audio.recording import Recording
from intel_spec.audio.speakers.activity import VoiceActivity
from intel_spec.audio.speakers.labels import Turn
from intel_spec.audio.speakers.voices import MOMENT, VoiceEncoder, Voices, unit

Labels = NDArray[np.intp]
Table = NDArray[np.float64]

_STEP, _BATCH = RATE // 4, 32
_MOST_LINKED = 2000  # moments, since the cost grows with the square. The rest join the nearest
_FIRST_GROUPS, _FIRST_SIZE = 32, 12
_SAME_VOICE = 0.92  # the share above which two groups are one speaker
_DOUBT = 0.031  # a small group differs by chance, and the more so the more it was picked from
_DRIFT = 0.03  # one voice may change between sentences, but is unlikely to go back and forth
_PRIOR_PAIRS = 10  # with which a group's likeness within leans to that of all groups
# What is briefer is the blend of two voices at a change of speaker, or a cough.
_LEAST_STEPS, _LEAST_TURN_STEPS = 8, 4


class ClusteredTurns:
    """This is the default finder of speakers' turns."""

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
        middles = np.array([(heard.start + heard.stop) // 2 for _, heard in steps])
        labels = find_speakers(voices, middles, speakers)
        turns: list[Turn] = []
        for (own, _), who in zip(steps, labels.tolist(), strict=True):
            goes_on = turns and turns[-1][1:] == (own.start / RATE, who)
            turns.append(
                Turn(turns.pop().start if goes_on else own.start / RATE, own.stop / RATE, who)
            )
        return turns


def find_speakers(voices: Voices, middles: Labels, count: int | None) -> Labels:
    """Starts from too many groups, and ends with `count` or with as many as stay unlike."""
    least, most = count or 1, count or MAX_SPEAKERS
    if len(voices) < (2 if count else 2 * _LEAST_STEPS):
        return np.zeros(len(voices), np.intp)

    def settle(labels: Labels) -> Labels:
        moved = _nearest(voices, _means(voices, labels))
        return moved if moved.max() + 1 >= least else _renumbered(labels)

    linked = voices[:: math.ceil(len(voices) / _MOST_LINKED)]
    groups = min(max(len(voices) // _FIRST_SIZE, 2, least), _FIRST_GROUPS, len(linked))
    labels = _nearest(voices, _means(linked, cut_tree(linkage(linked, "ward"), groups)[:, 0]))
    likeness = _Likeness(voices, middles)
    while labels.max() + 1 > least:
        shares, presence = np.triu(likeness.between(labels), 1), _presence(labels)
        if shares.max() <= _SAME_VOICE and presence.min() < 1:
            labels = _nearest(voices, np.delete(_means(voices, labels), presence.argmin(), axis=0))
        elif shares.max() > _SAME_VOICE or len(shares) > most:
            first, second = divmod(int(shares.argmax()), len(shares))
            labels = np.where(labels == second, first, labels)
        else:
            break
        labels = settle(labels)
    return settle(settle(settle(labels)))


class _Likeness:
    """Leaves out the pairs of moments that overlap, which are alike whoever speaks."""

    def __init__(self, voices: Voices, middles: Labels) -> None:
        self._voices, firsts, seconds, cosines = voices, [], [], []
        for lag in range(1, len(voices)):
            if not (overlap := middles[lag:] - middles[:-lag] < MOMENT).any():
                break
            firsts += np.flatnonzero(overlap).tolist()
            seconds += (np.flatnonzero(overlap) + lag).tolist()
            cosines += np.einsum("ne,ne->n", voices[:-lag], voices[lag:])[overlap].tolist()
        self._overlapping = np.array([firsts, seconds], np.intp)
        self._cosines = np.array(cosines)

    def between(self, labels: Labels) -> Table:
        """Gives each two groups' mean cosine across, as a share of their mean cosines within."""
        sizes, totals = np.bincount(labels), _sums(self._voices, labels).astype(float)
        cosines = totals @ totals.T - self._of_overlapping(labels, self._cosines)
        pairs = np.outer(sizes, sizes) - self._of_overlapping(labels, 1.0)
        usual = cosines.trace() / pairs.trace() if pairs.trace() else 1.0
        within = (cosines.diagonal() + _PRIOR_PAIRS * usual) / (pairs.diagonal() + _PRIOR_PAIRS)
        across = np.divide(cosines, pairs, out=np.ones_like(cosines), where=pairs > 0)
        doubt = _DOUBT * math.sqrt(len(labels)) / sizes
        speaks_once = _turn_counts(labels) == 1
        shares: Table = across / np.sqrt(np.outer(within, within)) + doubt + doubt[:, None]
        shares[np.outer(speaks_once, speaks_once)] += _DRIFT
        return shares

    def _of_overlapping(self, labels: Labels, values: Table | float) -> Table:
        """Sums them for each two groups. A moment also overlaps itself, with a cosine of 1."""
        sums = np.zeros((labels.max() + 1,) * 2)
        np.add.at(sums, tuple(labels[self._overlapping]), values)
        table: Table = sums + sums.T + np.diag(np.bincount(labels))
        return table


def _presence(labels: Labels) -> Table:
    """It is under 1 for a group that is too brief to be a speaker, in all or in its usual turn."""
    sizes, turns = np.bincount(labels), _turn_counts(labels)
    return np.minimum(sizes / _LEAST_STEPS, sizes / turns / _LEAST_TURN_STEPS)


def _turn_counts(labels: Labels) -> Labels:
    return np.bincount(labels[np.diff(labels, prepend=-1) != 0])


def _sums(voices: Voices, labels: Labels) -> Voices:
    return np.stack([voices[labels == each].sum(axis=0) for each in np.unique(labels)])


def _means(voices: Voices, labels: Labels) -> Voices:
    return unit(_sums(voices, labels))


def _nearest(voices: Voices, means: Voices) -> Labels:
    return _renumbered((voices @ means.T).argmax(axis=1))


def _renumbered(labels: Labels) -> Labels:
    return np.unique(labels, return_inverse=True)[1]


def _steps(start: int, end: int) -> Iterator[tuple[slice, slice]]:
    """Yields each step of a stretch of speech, and the moment around it within that stretch."""
    edges = np.linspace(start, end, max(1, round((end - start) / _STEP)) + 1).astype(int).tolist()
    for first, last in itertools.pairwise(edges):
        begin = max(start, min((first + last - MOMENT) // 2, end - MOMENT))
        yield slice(first, last), slice(begin, min(end, begin + MOMENT))
