"""The small fixed set of shapes that a device without dynamic shapes compiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_FIRST_BUCKET = 256


class Shape(NamedTuple):
    """The sizes of one compiled pass."""

    batch: int
    width: int  # tokens for each sequence
    bucket: int  # cached tokens that attention reads
    has_logits: bool


@dataclass(frozen=True)
class ShapePlan:
    """All the shapes that a model's passes may have."""

    widths: tuple[int, ...]  # of the passes that give logits
    chunk: int  # the width of a prefill pass, which gives none
    buckets: tuple[int, ...]
    batches: tuple[int, ...]

    @classmethod
    def covering(cls, widths: tuple[int, ...], chunk: int, context: int, batch: int) -> "ShapePlan":
        """Buckets double and batches quadruple, which bounds both the waste and the count."""
        return cls(widths, chunk, _ladder(_FIRST_BUCKET, 2, context), _ladder(1, 4, batch))

    @property
    def stride(self) -> int:
        """Gives the rows of one slot in a cache. Padding is written past a feed's end."""
        return self.buckets[-1] + max(self.chunk, *self.widths)

    def shapes(self) -> Iterator[Shape]:
        for bucket in self.buckets:
            yield Shape(1, self.chunk, bucket, has_logits=False)
            for batch in self.batches:
                yield from (Shape(batch, width, bucket, has_logits=True) for width in self.widths)

    def fit(self, batch: int, width: int, length: int, has_logits: bool) -> Shape:
        width = round_up(width, self.widths) if has_logits else self.chunk
        return Shape(
            round_up(batch, self.batches), width, round_up(length, self.buckets), has_logits
        )


def _ladder(first: int, factor: int, last: int) -> tuple[int, ...]:
    return (last,) if first >= last else (first, *_ladder(first * factor, factor, last))


def round_up(value: int, steps: tuple[int, ...]) -> int:
    return next(step for step in steps if step >= value)
