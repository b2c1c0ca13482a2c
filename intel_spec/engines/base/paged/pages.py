"""Which cache pages belong to which sequence."""

import itertools
from collections import Counter
from collections.abc import Callable

from intel_spec.decoding.runner import Slot

_FIRST_CAPACITY = 8
FORGOTTEN = -1  # in the place of a page that has left a window


class PageTable:
    """Slots share the pages of a common prefix, until one of them writes there."""

    def __init__(
        self, page_tokens: int, grow: Callable[[int], None], copy: Callable[[int, int], None]
    ) -> None:
        """`grow` is given the pages that the cache must hold, and `copy` a source and a place."""
        self.capacity = 0
        self.most_tokens: int | None = None  # growth stops short of this while it can
        self._page_tokens = page_tokens
        self._grow, self._copy = grow, copy
        self._slots = itertools.count()
        self._pages: dict[Slot, list[int]] = {}
        self._users: Counter[int] = Counter()
        self._free: list[int] = []

    def __getitem__(self, slot: Slot) -> list[int]:
        return self._pages[slot]

    @property
    def pages_in_use(self) -> int:
        return self.capacity - len(self._free)

    def count(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def open(self, forgotten: int = 0) -> Slot:
        slot = next(self._slots)
        self._pages[slot] = [FORGOTTEN] * forgotten
        return slot

    def reserve(self, tokens: int) -> None:
        """Grows once for what is about to be written in parts, since each growth copies all."""
        self._ensure_free(self.count(tokens))

    def fork(self, slot: Slot, length: int) -> Slot:
        shared, child = self._pages[slot][: self.count(length)], self.open()
        self._users.update(shared)
        self._pages[child] = shared
        return child

    def prepare_write(self, slot: Slot, start: int, end: int) -> None:
        """Gives the slot pages of its own for these positions, and none beyond."""
        pages, kept = self._pages[slot], self.count(start)
        self._truncate(pages, kept)
        is_shared = bool(start % self._page_tokens) and self._users[pages[-1]] > 1
        self._ensure_free(self.count(end) - kept + is_shared)
        if is_shared:
            self._copy(pages[-1], self._free[-1])
            self._users[pages[-1]] -= 1
            pages[-1] = self._take()
        pages += [self._take() for _ in range(self.count(end) - kept)]

    def forget_before(self, slot: Slot, position: int) -> None:
        pages = self._pages[slot]
        for index in reversed(range(min(position // self._page_tokens, len(pages)))):
            if pages[index] == FORGOTTEN:
                break
            self._drop(pages[index])
            pages[index] = FORGOTTEN

    def holds_from(self, slot: Slot, position: int) -> bool:
        return FORGOTTEN not in self._pages[slot][max(0, position) // self._page_tokens :][:1]

    def release(self, slot: Slot) -> None:
        self._truncate(self._pages.pop(slot), 0)

    def _take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _truncate(self, pages: list[int], count: int) -> None:
        while len(pages) > count:
            self._drop(pages.pop())

    def _drop(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page] and page != FORGOTTEN:
            self._free.append(page)

    def _ensure_free(self, count: int) -> None:
        if (short := count - len(self._free)) <= 0:
            return
        ample = max(self.capacity * 3 // 2, _FIRST_CAPACITY)
        if self.most_tokens:
            ample = min(ample, self.most_tokens // self._page_tokens)
        capacity = max(self.capacity + short, ample)
        self._grow(capacity)
        self._free[:0] = reversed(range(self.capacity, capacity))
        self.capacity = capacity
