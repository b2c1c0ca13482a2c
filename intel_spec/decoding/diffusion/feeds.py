"""Lays text and states of blocks out as one feed, with the mask that keeps them apart."""

from collections.abc import Sequence

import numpy as np

from intel_spec.decoding.runner import Feed, Ids, Slot


def grid(start: int, end: int, size: int) -> Ids:
    """Gives the block of each of these positions."""
    return np.arange(start, end) // size


def text_feed(slot: Slot, start: int, text: Sequence[int], blocks: Ids, scored: int = 0) -> Feed:
    """Each token sees all of its own block, and those before."""
    return Feed(slot, start, text, scored, mask=blocks <= blocks[:, None])


def with_copies(text: Feed, copies: Sequence[tuple[int, Sequence[int]]]) -> Feed:
    """Adds copies of blocks, each with its position. One sees itself and the text before it."""
    tokens, length = list(text.tokens), len(text.tokens)
    total = length + sum(len(ids) for _, ids in copies)
    mask, parents = np.zeros((total, total), np.bool_), list(range(-1, length - 1))
    mask[:length, :length] = text.mask
    for position, ids in copies:
        own, before = slice(len(tokens), len(tokens) + len(ids)), position - text.start
        mask[own, :before] = mask[own, own] = True
        parents += before - 1, *range(own.start, own.stop - 1)
        tokens += ids
    return Feed(text.slot, text.start, tokens, total - length, parents, mask=mask)
