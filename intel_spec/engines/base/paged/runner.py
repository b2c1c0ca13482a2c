"""Runs ragged feeds in passes of a bounded size, over a paged cache."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from intel_spec.decoding.runner import (
    SLOT_SLACK,
    Counters,
    EncoderInput,
    Feed,
    Floats,
    HostLogits,
    Limits,
    Logits,
    Slot,
)
from intel_spec.engines.base.paged.cache import Cache

# The most tokens in one pass. It bounds the activations' memory, whatever the prompt's length.
PASS_TOKENS = 192


class PagedRunner(abc.ABC):
    """A runner that takes feeds of any shape. An engine supplies one pass."""

    def __init__(self, limits: Limits, cache: Cache, state_width: int = 0) -> None:
        """`state_width` is that of all its taps."""
        self._pass_tokens = limits.chunk or PASS_TOKENS
        self.limits = replace(
            limits,
            chunk=self._pass_tokens,
            forks=True,
            token_bytes=cache.token_bytes + 4 * state_width,
        )
        self._cache, self.pages = cache, cache.pages
        self.counters = Counters()

    def limit_cache(self, tokens: int) -> None:
        context = min(self.limits.context, tokens - SLOT_SLACK - self.limits.slot_tokens)
        self.limits = replace(self.limits, context=context, cache_tokens=tokens)
        self.pages.most_tokens = tokens

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        return self._cache.open()

    def fork(self, slot: Slot, length: int) -> Slot:
        return self._cache.fork(slot, length)

    def keep_path(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        self._cache.keep_path(slot, start, places)

    def release(self, slot: Slot) -> None:
        self._cache.release(slot)

    def states(self, slot: Slot, start: int, end: int) -> Floats:
        return np.stack(self._cache.texts[slot].states[start:end])

    def warm_up(self) -> None:
        """A GPU builds its kernels for prefill and for checking on their first use."""
        slot = self.open()
        self.forward([Feed(slot, 0, [0] * min(self._pass_tokens, self.limits.context))])
        self.release(slot)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        for feed in feeds:
            self._catch_up(feed)
        return self._read(feeds)

    def _catch_up(self, feed: Feed) -> None:
        """Reads again whatever the slot cannot go on from."""
        text, start = self._cache.texts[feed.slot], feed.start
        if self.limits.short_context:
            is_long = self.limits.is_long(feed.committed or feed.start + len(feed.tokens))
            text.is_long, start = is_long, start if is_long == text.is_long else 0
        if (known := self._go_back(feed.slot, start)) < feed.start:
            tokens = text.tokens[: feed.start]
            try:
                self._read([Feed(feed.slot, known, tokens[known:], 0)])
            except BaseException:
                if self.limits.short_context:
                    text.tokens, text.is_long = tokens, None
                raise

    def _go_back(self, slot: Slot, length: int) -> int:
        """Returns the length, up to this one, that the slot can go on from."""
        return length

    def _is_long(self, feed: Feed) -> bool:
        return bool(self._cache.texts[feed.slot].is_long)

    def _read(self, feeds: Sequence[Feed]) -> list[Logits]:
        rows: dict[Slot, list[Floats]] = {feed.slot: [] for feed in feeds}
        groups = itertools.groupby(sorted(feeds, key=self._is_long), self._is_long)
        passes = (split_into_passes(list(alike), self._pass_tokens) for _, alike in groups)
        for pieces in itertools.chain.from_iterable(passes):
            (logits, *tapped), first = self._run(pieces), 0
            if tapped:
                self._keep_states(pieces, np.concatenate(tapped, axis=1))
            for piece in pieces:
                rows[piece.slot].append(logits[first : first + piece.num_logits])
                first += piece.num_logits
        return [
            self._as_logits(parts[0] if len(parts) == 1 else np.concatenate(parts))
            for parts in rows.values()
        ]

    def _keep_states(self, pieces: Sequence[Feed], states: Floats) -> None:
        """Each row is copied, or it would keep those of rejected guesses and of others alive."""
        rows = map(np.copy, states)
        for piece in pieces:
            self._cache.texts[piece.slot].states += itertools.islice(rows, len(piece.tokens))

    def _as_logits(self, values: Floats) -> Logits:
        return HostLogits(values)

    @abc.abstractmethod
    def _run(self, pieces: Sequence[Feed]) -> list[Floats]:
        """Runs one pass, whose pieces are all long or all short.

        It returns the logits that are due, in fresh memory, and then each tap.
        """

    def _lay_out(self, pieces: Sequence[Feed]) -> dict[str, list[int]]:
        """Makes room for the pieces, and lists their tokens with where each belongs.

        Each token has three positions: in time, height and width.
        """
        tokens: list[int] = []
        positions: list[int] = []
        parents: list[int] = []
        pages: list[int] = []
        logit_rows: list[int] = []
        token_begins, page_begins = [0], [0]
        for piece in pieces:
            end = piece.start + len(piece.tokens)
            tokens += piece.tokens
            positions += itertools.chain(*self._cache.prepare(piece))
            parents += piece.parents or range(-1, len(piece.tokens) - 1)
            pages += self.pages[piece.slot][: self.pages.count(end)]
            logit_rows += range(len(tokens) - piece.num_logits, len(tokens))
            token_begins.append(len(tokens))
            page_begins.append(len(pages))
        return {
            "token_ids": tokens,
            "positions": positions,
            "parents": parents,
            "past_lengths": [piece.start for piece in pieces],
            "token_begins": token_begins,
            "pages": pages,
            "page_begins": page_begins,
            "picked": logit_rows,
        }


def split_into_passes(feeds: Sequence[Feed], pass_tokens: int) -> Iterator[list[Feed]]:
    """Cuts feeds into pieces, and groups those into passes of at most `pass_tokens` tokens.

    A tree stays whole, and so does a feed with a mask.
    """
    pieces: list[Feed] = []
    room = pass_tokens
    for feed in feeds:
        stays_whole = feed.parents or feed.mask is not None
        if stays_whole and pieces and len(feed.tokens) > room:
            yield pieces
            pieces, room = [], pass_tokens
        done = 0
        while done < len(feed.tokens):
            end = len(feed.tokens) if stays_whole else min(len(feed.tokens), done + room)
            pieces.append(feed.piece(done, end))
            room, done = room - (end - done), end
            if room <= 0:
                yield pieces
                pieces, room = [], pass_tokens
    if pieces:
        yield pieces
