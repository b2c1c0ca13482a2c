"""What every paged cache does for its slots, whatever memory holds the pages."""

import abc
from collections.abc import Sequence

from intel_spec.decoding.runner import Feed, Slot
from intel_spec.engines.base.paged.pages import PageTable
from intel_spec.engines.base.paged.text import Position, SlotText


class Cache(abc.ABC):
    """The slots of a paged cache, each with its pages and its text."""

    def __init__(self, pages: PageTable) -> None:
        self.pages = pages
        self.texts: dict[Slot, SlotText] = {}

    @property
    @abc.abstractmethod
    def token_bytes(self) -> int: ...

    @abc.abstractmethod
    def move(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        """Moves what it remembers of the tokens at these places to `start` and on."""

    def open(self) -> Slot:
        self.texts[slot := self.pages.open()] = SlotText()
        return slot

    def fork(self, slot: Slot, length: int) -> Slot:
        self.texts[child := self.pages.fork(slot, length)] = self.texts[slot].start(length)
        return child

    def release(self, slot: Slot) -> None:
        self.pages.release(slot)
        del self.texts[slot]

    def keep_path(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        self.move(slot, start, places)
        self.texts[slot].move(start, places)

    def prepare(self, piece: Feed) -> list[Position]:
        """Makes room for its tokens, and returns their positions."""
        self.pages.prepare_write(piece.slot, piece.start, piece.start + len(piece.tokens))
        return self.texts[piece.slot].write(piece)
