"""How well `--diarize` counts speakers and tells them apart, on people's voices.

python benchmarks/speakers.py VOICES [--recordings FOLDER]

VOICES holds GROUP/PERSON/FILE. The people of one conversation come from one group, such as women,
so that they sound alike. FOLDER holds real conversations, with RTTM files that say who spoke when.
"""

import argparse
import collections
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.signal import butter, fftconvolve, sosfilt

from intel_spec.audio.files import read_audio
from intel_spec.audio.recording import Samples
from intel_spec.audio.speakers.labels import RATE, Turn, load_turn_finder

Case = tuple[str, Samples, list[Turn]]

TURN_SECONDS, PAUSE_SECONDS, SECONDS_EACH = (1, 6), (0, 0.5), 60
LEAST_SECONDS = 2  # that someone must speak alone, to be counted


def as_recorded(sound: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return sound


def telephone(sound: np.ndarray, random: np.random.Generator) -> np.ndarray:
    noisy = sound + random.normal(0, sound.std() * 10 ** (-30 / 20), len(sound))
    return sosfilt(butter(6, [300, 3400], "band", fs=RATE, output="sos"), noisy)


def room(sound: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Its echo fades by 60 dB in 0.4 s."""
    echo = 0.03 * random.normal(size=RATE * 4 // 10) * np.logspace(0, -3, RATE * 4 // 10)
    sound = sound + fftconvolve(sound, echo)[: len(sound)]
    return sound + random.normal(0, sound.std() * 10 ** (-25 / 20), len(sound))


def conversation(people: list[Path], random: np.random.Generator) -> tuple[Samples, list[Turn]]:
    """They take turns, all equally loud, until each has said everything."""
    unsaid = {}
    for person in people:
        files = random.permutation(sorted(person.iterdir()))
        sound = np.concatenate([read_audio(file, RATE)[:] for file in files])[: SECONDS_EACH * RATE]
        unsaid[person] = 0.05 * sound / sound.std()
    parts, turns, now = [], [], 0.0
    for person in itertools.cycle(people):
        if not any(map(len, unsaid.values())):
            break
        said, unsaid[person] = np.split(unsaid[person], [int(RATE * random.uniform(*TURN_SECONDS))])
        if len(said):
            pause = RATE * random.uniform(*PAUSE_SECONDS) if len(people) > 1 else 0
            parts.append(np.pad(said, (0, int(pause))))
            turns.append(Turn(now, now + len(said) / RATE, person))
            now += len(parts[-1]) / RATE
    return np.concatenate(parts), turns


def made_up(voices: Path, count: int) -> Iterator[Case]:
    random, groups = np.random.default_rng(0), sorted(voices.iterdir())
    for channel, size, number in itertools.product(
        (as_recorded, telephone, room), (1, 2, 4), range(count)
    ):
        if len(group := sorted(groups[number % len(groups)].iterdir())) >= size:
            sound, turns = conversation(list(random.choice(group, size, replace=False)), random)
            yield f"{channel.__name__}, {size}", channel(sound, random).astype(np.float32), turns


def recorded(folder: Path) -> Iterator[Case]:
    turns = collections.defaultdict(list)
    for file in folder.glob("*.rttm"):
        for _, name, _, start, length, _, _, who, *_ in map(str.split, file.open()):
            turns[name].append(Turn(float(start), float(start) + float(length), who))
    for file in sorted(folder.glob("*.wav")):
        if file.stem in turns:
            yield file.stem, read_audio(file, RATE)[:], turns[file.stem]


def score(found: list[Turn], true: list[Turn]) -> tuple[int, int, float]:
    """Gives both counts, and the share that is right of what one person says alone."""
    times = np.arange(0, max(turn.end for turn in true), 0.02)

    def speaking(turns: list[Turn]) -> np.ndarray:
        rows = collections.defaultdict(lambda: np.zeros(len(times), bool))
        for start, end, who in turns:
            rows[who] |= (start <= times) & (times < end)
        return np.array(list(rows.values()), float).reshape(-1, len(times))

    ours, theirs = speaking(found), speaking(true)
    theirs *= theirs.sum(axis=0) == 1
    shared = ours @ theirs.T
    right = shared[linear_sum_assignment(shared, maximize=True)].sum() / max(shared.sum(), 1)
    return len(ours), max(1, int((0.02 * theirs.sum(axis=1) >= LEAST_SECONDS).sum())), right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voices", type=Path, nargs="?")
    parser.add_argument("--recordings", type=Path)
    parser.add_argument("--count", type=int, default=30, help="conversations of each kind")
    arguments, find_turns = parser.parse_args(), load_turn_finder(None)
    cases = itertools.chain(
        made_up(arguments.voices, arguments.count) if arguments.voices else (),
        recorded(arguments.recordings) if arguments.recordings else (),
    )
    for name, alike in itertools.groupby(cases, lambda case: case[0]):
        ours, theirs, right = np.array([score(find_turns(s, None), t) for _, s, t in alike]).T
        print(
            f"{name}: {(ours == theirs).sum()} of {len(ours)} counted right, "
            f"{(ours > theirs).sum()} too high; {right.mean():.1%} of the speech right",
            flush=True,
        )


if __name__ == "__main__":
    main()
