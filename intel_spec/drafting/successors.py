"""Guesses from what the target found likeliest the last times that it read the same tokens.

Every checked token adds to the table, also one that was rejected, so it costs no pass of its own.
"""

from collections import OrderedDict
from collections.abc import Mapping

from intel_spec.decoding.runner import Ranking

KEPT = 4  # successors of each context
_MOST_CONTEXTS = 1 << 15  # about 20 MB
_MEMORY = 0.9  # for each time that a context comes again
# How many sightings the chances of the shorter context count for.
_TOKEN_PRIOR, _PAIR_PRIOR = 2.0, 2.0

Bigram = tuple[int, int]  # the last two tokens
Context = int | Bigram
Entry = tuple[float, dict[int, float]]  # faded sightings, and each successor's share of those
Table = Mapping[Context, Entry]
_UNSEEN: Entry = 0.0, {}


class Successors:
    """This table holds the likeliest tokens after each recent token and bigram."""

    def __init__(self, habits: Table | None = None) -> None:
        """It starts from the `habits`, which it never changes."""
        self._table, self._habits = OrderedDict[Context, Entry](), habits or {}

    def learn(self, bigram: Bigram, ranking: Ranking) -> None:
        for context in bigram[1], bigram:
            sightings, old = self._table.pop(context, self._habits.get(context, _UNSEEN))
            shares = {token: _MEMORY * share for token, share in old.items()}
            for token, probability in ranking:
                shares[token] = shares.get(token, 0.0) + probability
            self._table[context] = _MEMORY * sightings + 1, dict(_best(shares))
        while len(self._table) > _MOST_CONTEXTS:
            self._table.popitem(last=False)

    def after(self, bigram: Bigram) -> Ranking:
        chances: dict[int, float] = {}
        for context, prior in (bigram[1], _TOKEN_PRIOR), (bigram, _PAIR_PRIOR):
            sightings, shares = self._table.get(context) or self._habits.get(context, _UNSEEN)
            chances = {
                token: (shares.get(token, 0.0) + prior * chances.get(token, 0.0))
                / (sightings + prior)
                for token in shares | chances
            }
        return _best(chances)


def _best(shares: dict[int, float]) -> Ranking:
    return sorted(shares.items(), key=lambda item: -item[1])[:KEPT]
