"""Lays feeds out as the rectangles that a static pass takes. It all happens on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from intel_spec.decoding.runner import Feed, Ids, ancestors
from intel_spec.engines.torch.shapes import Shape


@dataclass(frozen=True)
class Piece:
    """The tokens of a feed that one pass takes. A tree may go on over several."""

    feed: Feed
    begin: int
    end: int

    def __len__(self) -> int:
        return self.end - self.begin

    @property
    def start(self) -> int:
        return self.feed.start + self.begin

    @property
    def wanted(self) -> slice:
        """Gives the rows whose logits the feed has asked for."""
        first = len(self.feed.tokens) - self.feed.num_logits
        return slice(max(0, first - self.begin), len(self))

    def mask(self, bucket: int) -> tuple[Ids, Ids]:
        """Gives each token's position, and how far each cached one lies behind it in its own text.

        That age is negative for those that it must not see.
        """
        start, parents, rows = self.feed.start, self.feed.parents, slice(self.begin, self.end)
        positions, own = np.arange(bucket), slice(start, start + self.end)
        if parents is None:
            return positions[own][rows], positions[own][rows, None] - positions
        follows = ancestors(parents[: self.end])
        positions[own] = start + follows.sum(axis=1) - 1
        ages = positions[own][rows, None] - positions
        ages[:, own][~follows[rows]] = -1
        return positions[own][rows], ages


@dataclass(frozen=True)
class Rectangle:
    """The pieces of one pass, padded to a static shape."""

    tokens: Ids  # [batch, width]
    positions: Ids  # [batch, width]
    places: Ids  # [batch, width], within the slot
    slots: Ids  # [batch]
    ages: Ids  # [batch, width, bucket]


def lay_out(pieces: Sequence[Piece], shape: Shape) -> Rectangle:
    """Padding repeats a piece's last token past its end, where the next feed writes over it."""
    rows = []
    for piece in pieces:
        taken = np.arange(shape.width).clip(max=len(piece) - 1)
        tokens = np.array(piece.feed.tokens[piece.begin : piece.end])
        positions, ages = piece.mask(shape.bucket)
        places = piece.start + np.arange(shape.width)
        rows.append((tokens[taken], positions[taken], places, piece.feed.slot, ages[taken]))
    # A spare row repeats the first, so it writes the same values to the same places.
    rows += rows[:1] * (shape.batch - len(rows))
    return Rectangle(*(np.array(each, np.int64) for each in zip(*rows, strict=True)))
