"""Learns how often guesses are right, from what their sources claim."""

from collections import defaultdict
from dataclasses import dataclass

from intel_spec.decoding.verification import FREE_ORIGINS, Guess, Origin

PRIOR_WEIGHT = 6.0
LONG_MEMORY = 0.995  # for each guess
_BINS = 10
_TRUST_WEIGHT = 4.0  # hits that a source is credited with at first
_MOST_CLAIM, _MOST_RIVAL_CLAIM = 0.98, 0.6

_Source = tuple[Origin, bool]  # the origin, and whether the guess is a rival


@dataclass
class Tally:
    """A tally counts hits and tries, of which the older ones may fade."""

    hits: float = 0.0
    tries: float = 0.0

    def add(self, hit: bool, memory: float = 1.0, weight: float = 1.0) -> None:
        self.fade(memory)
        self.hits += hit
        self.tries += weight

    def fade(self, memory: float) -> None:
        self.hits *= memory
        self.tries *= memory

    def rate(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.tries + weight)


class Chances:
    """Counts hits by confidence. Where those are few, it goes by the source's record as a whole."""

    def __init__(self) -> None:
        self._hits: dict[tuple[_Source, int], Tally] = defaultdict(Tally)
        self._trust: dict[_Source, Tally] = defaultdict(Tally)  # hits, against those claimed

    def of(self, guess: Guess) -> float:
        """That it is accepted if those before it are, and for a rival, if its favourite is not."""
        source, step, claim = _classify(guess)
        trust = min(1.0, self._trust[source].rate(1.0, _TRUST_WEIGHT))
        return self._hits[source, step].rate(claim * trust, PRIOR_WEIGHT)

    def learn(self, guess: Guess, hit: bool) -> None:
        source, step, claim = _classify(guess)
        self._hits[source, step].add(hit, LONG_MEMORY)
        self._trust[source].add(hit, LONG_MEMORY, claim)


def _classify(guess: Guess) -> tuple[_Source, int, float]:
    """Gives its source, the bin of its confidence, and the chance that this confidence suggests."""
    if guess.share is not None:
        level, claim = guess.share, min(guess.share, _MOST_RIVAL_CLAIM)
    else:
        level = guess.confidence
        claim = min(level if guess.origin in FREE_ORIGINS else level**0.6, _MOST_CLAIM)
    return (guess.origin, guess.share is not None), min(int(level * _BINS), _BINS - 1), claim
