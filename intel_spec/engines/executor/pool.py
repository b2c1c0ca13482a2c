"""The executor's keys and values, in pages that are laid out as csrc/arithmetic/layout.hpp says."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.runner import Slot
from intel_spec.engines.base.paged.pages import PageTable
from intel_spec.kernels.arithmetic import LANES, PAGE_TOKENS
from intel_spec.kernels.executor import CacheShape, LayerCache

# Layers share arrays, so that moving a token takes few calls. An array that grows is held twice for
# a moment, so each must stay a small part of the whole.
_LAYERS_IN_AN_ARRAY = 6


class Pool:
    """Holds the layers that have one window, and so share their tables of pages."""

    def __init__(
        self, shapes: Sequence[CacheShape], kind: type, on_growth: Callable[[], None]
    ) -> None:
        """`on_growth` is called before any memory moves."""
        self.pages, self._on_growth = PageTable(PAGE_TOKENS, self._grow, self._copy_page), on_growth
        self._keys: list[NDArray[Any]] = []  # [layer, page, head, element, token]
        self._values: list[NDArray[Any]] = []  # [layer, page, head, token, element]
        self._scales: list[NDArray[Any]] = []  # [layer, page, head, key or value, token]
        for (heads, size), alike in itertools.groupby((s.kv_heads, s.head_size) for s in shapes):
            count, padded = len(list(alike)), -(-size // LANES) * LANES
            for first in range(0, count, _LAYERS_IN_AN_ARRAY):
                empty = min(_LAYERS_IN_AN_ARRAY, count - first), 0, heads
                self._keys.append(np.zeros((*empty, size, PAGE_TOKENS), kind))
                self._values.append(np.zeros((*empty, PAGE_TOKENS, padded), kind))
                if kind is np.int8:
                    self._scales.append(np.zeros((*empty, 2, PAGE_TOKENS), np.float32))
        page_bytes = (a.itemsize * len(a) * math.prod(a.shape[2:]) for a in self._arrays())
        self.token_bytes = sum(page_bytes) // PAGE_TOKENS

    def layers(self) -> list[LayerCache]:
        pages = min((array.shape[1] for array in self._arrays()), default=0)
        addresses = (
            [layer.ctypes.data for layer in itertools.chain(*arrays)]
            for arrays in (self._keys, self._values, self._scales)
        )
        return [LayerCache(*each, pages) for each in itertools.zip_longest(*addresses)]

    def move(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        pages = self.pages[slot]
        for view in (*(each.swapaxes(3, 4) for each in self._keys + self._scales), *self._values):
            for new, old in enumerate(places, start):
                held = view[:, pages[old // PAGE_TOKENS], :, old % PAGE_TOKENS]
                view[:, pages[new // PAGE_TOKENS], :, new % PAGE_TOKENS] = held

    def read(self, pages: Sequence[int]) -> list[NDArray[Any]]:
        return [array.take(pages, axis=1) for array in self._arrays()]

    def write(self, pages: Sequence[int], contents: Sequence[NDArray[Any]]) -> None:
        for array, content in zip(self._arrays(), contents, strict=True):
            array[:, pages] = content

    def _arrays(self) -> list[NDArray[Any]]:
        return self._keys + self._values + self._scales

    def _grow(self, pages: int) -> None:
        self._on_growth()
        for arrays in self._keys, self._values, self._scales:
            for number, old in enumerate(arrays):
                if (held := old.shape[1]) < pages:
                    grown = np.zeros((len(old), pages, *old.shape[2:]), old.dtype)
                    grown[:, :held] = old
                    arrays[number] = grown

    def _copy_page(self, source: int, place: int) -> None:
        for array in self._arrays():
            array[:, place] = array[:, source]
