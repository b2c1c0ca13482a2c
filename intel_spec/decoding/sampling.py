"""The filters of sampling, and noise that is a function of where it is used."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.runner import Floats, Ids
from intel_spec.errors import UsageError

Probs = NDArray[np.float64]

_TOP_H_TOKENS = 100
_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


@dataclass(frozen=True)
class Noise:
    """A counter-based generator (SplitMix64). It has no state, so the order of draws is moot."""

    key: int

    def at(self, *coordinates: int) -> "Noise":
        key = self.key
        for coordinate in coordinates:
            key = (key + (coordinate + 1) * _GOLDEN) & _MASK
            for shift, factor in _MIXERS:
                key = (key ^ key >> shift) * factor & _MASK
            key ^= key >> 31
        return Noise(key)

    def uniform(self) -> float:
        return (self.key >> 11) / 2**53

    def uniforms(self, ids: Ids) -> NDArray[np.float64]:
        """One number in (0, 1) for each token id."""
        keys = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(_GOLDEN) + np.uint64(self.key)
        for shift, factor in _MIXERS:
            keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
        keys ^= keys >> np.uint64(31)
        return ((keys >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


@dataclass(frozen=True)
class Distribution:
    """A distribution holds the tokens that the filters have left, with their probabilities."""

    ids: Ids  # ascending
    probs: Probs

    @property
    def entropy(self) -> float:
        return float(_entropies(self.probs).sum())

    def probs_of(self, ids: Ids) -> Probs:
        places = np.minimum(np.searchsorted(self.ids, ids), len(self.ids) - 1)
        return np.where(self.ids[places] == ids, self.probs[places], 0.0)

    def prob_of(self, token: int) -> float:
        return float(self.probs_of(np.array([token]))[0])

    def draw(self, noise: Noise) -> int:
        """Close distributions mostly draw alike."""
        return int(self.ids[self.race(noise).argmax()])

    def race(self, noise: Noise) -> NDArray[np.float64]:
        """Gumbel-max, as a race of exponentials."""
        return self.probs / -np.log(noise.uniforms(self.ids))


@dataclass(frozen=True)
class Filters:
    """The filters of transformers, in its order and with its treatment of ties."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float | None = None
    top_h: float | None = None
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0

    @property
    def for_drafts(self) -> "Filters":
        """The others would cost a draft's step more than they improve its guess."""
        return Filters(self.temperature, self.top_k, self.top_p)

    def apply(self, logits: Floats, token_ids: Ids | None = None) -> Distribution:
        """`token_ids` names the columns, in ascending order, if they are not the ids themselves."""
        peak = logits.max()
        if not np.isfinite(peak):
            raise UsageError(
                f"No token can be sampled: the best score is {peak}. "
                "Loosen the options that ban tokens, or export the model again."
            )
        floor = np.finfo(np.float32).min
        if 0 < self.top_k < len(logits):
            floor = max(floor, np.partition(logits, -self.top_k)[-self.top_k])
        if self.top_h:
            floor = max(floor, self._entropy_floor(logits, self.top_h))
        columns = np.flatnonzero(logits >= floor)
        weights = np.exp((logits[columns].astype(np.float64) - peak) / self.temperature)
        for keep in self._cuts():
            kept = keep(weights / weights.sum())
            columns, weights = columns[kept], weights[kept]
        ids = columns if token_ids is None else token_ids[columns]
        return Distribution(ids, weights / weights.sum())

    def _cuts(self) -> Iterator[Callable[[Probs], Ids]]:
        """Each picks from the probabilities that the one before has left."""
        if self.top_p < 1:
            yield self._nucleus
        if share := self.min_p:
            yield lambda probs: _from(probs, share * probs.max())
        if self.typical_p < 1:
            yield self._typical
        if 0 < self.epsilon_cutoff < 1:
            yield lambda probs: _from(probs, self.epsilon_cutoff)
        if 0 < (eta := self.eta_cutoff) < 1:
            yield lambda probs: _from(probs, min(eta, eta**0.5 * np.exp(-_entropies(probs).sum())))

    def _entropy_floor(self, logits: Floats, share: float) -> np.float32:
        """Top-H (Potraghloo et al., 2025) keeps the best tokens within a share of the entropy."""
        best = np.sort(logits)[::-1][:_TOP_H_TOKENS]
        weights = np.exp((best.astype(np.float64) - best[0]) / self.temperature)
        sums = np.cumsum(_entropies(weights / weights.sum()))
        return np.float32(best[max(1, int((sums <= share * sums[-1]).sum())) - 1])

    def _typical(self, probs: Probs) -> Ids:
        """Keeps the tokens whose surprise is nearest to the entropy (Meister et al., 2023)."""
        distances = np.abs(_surprises(probs) - _entropies(probs).sum())
        order = np.argsort(distances)
        last = min(int(np.searchsorted(np.cumsum(probs[order]), self.typical_p)), len(probs) - 1)
        return np.flatnonzero(distances <= distances[order[last]])

    def _nucleus(self, probs: Probs) -> Ids:
        # Tokens below this bound hold less than 1 - top_p together, so they need no sorting.
        likely = np.flatnonzero(probs >= min((1 - self.top_p) / len(probs), probs.max()))
        order = likely[np.argsort(-probs[likely], kind="stable")]
        count = np.searchsorted(np.cumsum(probs[order]), self.top_p) + 1
        return np.sort(order[:count])


def _from(probs: Probs, least: float) -> Ids:
    """The best token always stays."""
    return np.flatnonzero(probs >= min(least, probs.max()))


def _surprises(probs: Probs) -> Probs:
    return np.asarray(-np.log(np.maximum(probs, np.finfo(np.float64).tiny)))


def _entropies(probs: Probs) -> Probs:
    """Gives each token's part of the entropy."""
    return probs * _surprises(probs)
