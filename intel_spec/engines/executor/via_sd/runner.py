"""A target that asks its slim sub-model first, and all its layers only when that is in doubt."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from intel_spec.decoding.runner import EncoderInput, Feed, Floats, HostLogits, Logits, Slot
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.routing.options import ViaSd

# Added to an accepted guess's logit. Any rule then picks it, unless something bans the token.
_FAVOUR = 100.0


class TieredRunner:
    """The two share one cache. The full model writes over what the slim one has left in it."""

    def __init__(self, full: ExecutorRunner, slim: ExecutorRunner, settings: ViaSd) -> None:
        self.limits, self.counters = replace(full.limits, trees=False), full.counters
        self.rounds = self.full_rounds = 0  # of those that have had guesses
        self._full, self._slim, self._settings = full, slim, settings
        self._exact: dict[Slot, int] = {}  # how much of each cache is the full model's

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        self._exact[slot := self._full.open()] = 0
        return slot

    def fork(self, slot: Slot, length: int) -> Slot:
        self._exact[child := self._full.fork(slot, length)] = min(length, self._exact[slot])
        return child

    def release(self, slot: Slot) -> None:
        del self._exact[slot]
        self._full.release(slot)

    def warm_up(self) -> None:
        self._full.warm_up()

    def limit_cache(self, tokens: int) -> None:
        self._full.limit_cache(tokens)
        self.limits = replace(self._full.limits, trees=False)

    def resumable(self, slot: Slot, length: int) -> int:
        return self._full.resumable(slot, min(length, self._exact[slot]))

    def remember_after(self, tokens: Collection[int]) -> None:
        self._full.remember_after(tokens)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        """A feed with no guesses, as in plain decoding, goes straight to the full model."""
        for feed in feeds:
            self._exact[feed.slot] = min(self._exact[feed.slot], feed.start)
        guessed = [feed for feed in feeds if _guesses(feed)]
        settled = {feed.slot: list[Floats]() for feed in feeds}
        for feed, logits in zip(guessed, self._slim.forward(guessed), strict=True):
            settled[feed.slot] = self._settle(logits, _guesses(feed))
        doubtful = [f for f in feeds if len(settled[f.slot]) < f.num_logits or not f.num_logits]
        self.rounds += len(guessed)
        self.full_rounds += sum(bool(_guesses(feed)) for feed in doubtful)
        whole = [self._from_exact(feed, len(settled[feed.slot])) for feed in doubtful]
        for feed, logits in zip(whole, self._full.forward(whole), strict=True):
            settled[feed.slot] += map(logits.row, range(feed.num_logits))
            self._exact[feed.slot] = feed.start + len(feed.tokens)
        return [HostLogits(np.array(rows)) for rows in settled.values()]

    def _settle(self, logits: Logits, guesses: Sequence[int]) -> list[Floats]:
        """Gives the rows that the slim model answers for. The full model owes any others."""
        rows: list[Floats] = []
        for number, guess in enumerate(guesses):
            row = logits.row(number).copy()
            ratio = math.exp(row[guess] - row.max())  # of its probability to the best one's
            if not ratio > self._settings.rewrite_above:
                return rows
            if ratio <= self._settings.accept_above:
                return [*rows, *map(logits.row, range(number, len(guesses) + 1))]
            row[guess] += _FAVOUR
            rows.append(row)
        is_sure = logits.confidence(len(guesses)) > self._settings.accept_above
        return [*rows, logits.row(len(guesses))] if is_sure else rows

    def _from_exact(self, feed: Feed, settled: int) -> Feed:
        start = self._exact[feed.slot]
        tokens = [*self._full.cache.texts[feed.slot].tokens[start : feed.start], *feed.tokens]
        return Feed(feed.slot, start, tokens, feed.num_logits - settled, None, feed.committed)


def _guesses(feed: Feed) -> Sequence[int]:
    return () if feed.committed is None else feed.tokens[feed.committed - feed.start :]
