"""The executor's keys and values, in pages that are laid out as csrc/arithmetic/layout.hpp says."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from intel_spec.backends.paged.pages import PageTable
from intel_spec.decoding.runner import Slot
from intel_spec.kernels.arithmetic import LANES, PAGE_TOKENS
from intel_spec.kernels.executor import LayerCache, c_array
from intel_spec.models.description import Description

# Layers share arrays, so that moving a token takes few calls. An array that grows is held twice for
# a moment, so each must stay a small part of the whole.
_LAYERS_IN_AN_ARRAY = 6


class NativeCache:
    def __init__(self, description: Description) -> None:
        self.pages = PageTable(PAGE_TOKENS, self._grow, self._copy_page)
        self._keys: list[NDArray[np.float16]] = []  # [layer, page, head, element, token]
        self._values: list[NDArray[np.float16]] = []  # [layer, page, head, token, element]
        self.token_bytes = 0
        shapes = ((block.mixer.kv_heads, block.mixer.head_size) for block in description.blocks)
        for (heads, size), alike in itertools.groupby(shapes):
            count, padded = len(list(alike)), -(-size // LANES) * LANES
            self.token_bytes += 2 * count * heads * (size + padded)
            for first in range(0, count, _LAYERS_IN_AN_ARRAY):
                layers = min(_LAYERS_IN_AN_ARRAY, count - first)
                self._keys.append(np.zeros((layers, 0, heads, size, PAGE_TOKENS), np.float16))
                self._values.append(np.zeros((layers, 0, heads, PAGE_TOKENS, padded), np.float16))
        self._locate()

    def move(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        pages = self.pages[slot]
        for view in (*(keys.swapaxes(3, 4) for keys in self._keys), *self._values):
            for new, old in enumerate(places, start):
                held = view[:, pages[old // PAGE_TOKENS], :, old % PAGE_TOKENS]
                view[:, pages[new // PAGE_TOKENS], :, new % PAGE_TOKENS] = held

    def _grow(self, pages: int) -> None:
        self.layers = c_array(LayerCache, [])  # an interruption must not leave stale addresses
        try:
            for arrays in self._keys, self._values:
                for number, old in enumerate(arrays):
                    if (held := old.shape[1]) < pages:
                        grown = np.zeros((len(old), pages, *old.shape[2:]), np.float16)
                        grown[:, :held] = old
                        arrays[number] = grown
        finally:
            self._locate()

    def _locate(self) -> None:
        pairs = zip(itertools.chain(*self._keys), itertools.chain(*self._values), strict=True)
        layers = [LayerCache(k.ctypes.data, v.ctypes.data, min(len(k), len(v))) for k, v in pairs]
        self.layers = c_array(LayerCache, layers)

    def _copy_page(self, source: int, place: int) -> None:
        for array in (*self._keys, *self._values):
            array[:, place] = array[:, source]
