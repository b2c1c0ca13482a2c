"""Which cache pages belong to which sequence."""

import itertools
from collections.abc import Callable

from intel_spec.decoding.runner import Slot

_FIRST_CAPACITY = 8


class PageTable:
    def __init__(self, page_tokens: int, grow: Callable[[int], None]) -> None:
        """`grow` is given the number of pages that the cache must hold from then on."""
        self._page_tokens = page_tokens
        self._grow = grow
        self._slots = itertools.count()
        self._pages: dict[Slot, list[int]] = {}
        self._free: list[int] = []
        self.capacity = 0

    @property
    def pages_in_use(self) -> int:
        return self.capacity - len(self._free)

    def open(self) -> Slot:
        slot = next(self._slots)
        self._pages[slot] = []
        return slot

    def reserve(self, slot: Slot, tokens: int) -> list[int]:
        """The pages of a slot's first `tokens` tokens. A slot keeps its pages through rollbacks."""
        pages, needed = self._pages[slot], -(-tokens // self._page_tokens)
        if (short := needed - len(pages) - len(self._free)) > 0:
            capacity = max(self.capacity + short, self.capacity * 3 // 2, _FIRST_CAPACITY)
            self._grow(capacity)
            self._free[:0] = reversed(range(self.capacity, capacity))
            self.capacity = capacity
        while len(pages) < needed:
            pages.append(self._free.pop())
        return pages[:needed]

    def release(self, slot: Slot) -> None:
        self._free += reversed(self._pages.pop(slot))
