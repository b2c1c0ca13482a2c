"""Cache tensors, in host memory or on a GPU. Their first axis counts pages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import openvino as ov

from intel_spec.decoding.runner import Slot
from intel_spec.engines.base.paged.cache import Cache
from intel_spec.engines.base.paged.pages import PageTable
from intel_spec.kernels.ops import AttentionShape

CACHE, STATE_TABLE = "_cache.", "_state_table."  # in the names of a graph's inputs
Layouts = Mapping[tuple[str, str], AttentionShape]  # of native caches, by their inputs' names


class HostMemory:
    """Allocates and copies the pages of a cache on the CPU."""

    def grow(self, kind: ov.Type, shape: list[int], old: Any) -> Any:
        grown, held = ov.Tensor(kind, shape), old.shape[0] if old else 0
        grown.data[held:] = 0
        if old:
            grown.data[:held] = old.data
        return grown

    def copy_page(self, cache: Any, source: int, place: int) -> None:
        cache.data[place] = cache.data[source]


class DeviceMemory(HostMemory):
    """A host tensor would cross the bus in every pass."""

    def __init__(self, context: ov.RemoteContext) -> None:
        self._context = context

    def grow(self, kind: ov.Type, shape: list[int], old: Any) -> Any:
        grown = self._context.create_tensor(kind, ov.Shape(shape), {})
        held = old.get_shape()[0] if old else 0
        # The plugin neither clears a new tensor nor offers a fill. A stray NaN would survive a
        # kernel that masks a page's unwritten end by multiplying.
        zeros = super().grow(kind, [shape[0] - held, *shape[1:]], None)
        _pages(grown, held, shape[0]).copy_from(zeros)
        if old:
            _pages(grown, 0, held).copy_from(old)
        return grown

    def copy_page(self, cache: Any, source: int, place: int) -> None:
        _pages(cache, place, place + 1).copy_from(_pages(cache, source, source + 1))


def _pages(cache: Any, begin: int, end: int) -> Any:
    page = list(cache.get_shape())[1:]
    corners = ov.Coordinate([begin, *[0] * len(page)]), ov.Coordinate([end, *page])
    return ov.RemoteTensor(cache, *corners)


class PagedCache(Cache):
    """The cache inputs of a graph whose names hold `marker`. Several requests may read them."""

    def __init__(
        self,
        compiled: ov.CompiledModel,
        page_tokens: int,
        memory: HostMemory,
        layouts: Layouts,
        marker: str = CACHE,
    ) -> None:
        super().__init__(PageTable(page_tokens, self._grow, self._copy_page))
        self.layouts = {names: shape for names, shape in layouts.items() if marker in names[0]}
        self.tensors: dict[str, Any] = {}
        self._page_tokens, self._memory = page_tokens, memory
        self._ports = {p.get_any_name(): p for p in compiled.inputs if marker in p.get_any_name()}
        self._readers: list[tuple[ov.InferRequest, set[str]]] = []

    @property
    def token_bytes(self) -> int:
        sizes = (
            math.prod(_page_shape(p)) * p.get_element_type().size for p in self._ports.values()
        )
        return int(sum(sizes) // self._page_tokens)

    def bind(self, compiled: ov.CompiledModel, request: ov.InferRequest) -> None:
        names = {port.get_any_name() for port in compiled.inputs}
        self._readers.append((request, names))
        for name in names & self.tensors.keys():
            request.set_tensor(name, self.tensors[name])

    def move(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        pages, size = self.pages[slot], self._page_tokens
        for (keys, values), shape in self.layouts.items():
            for view in shape.views(self.tensors[keys], self.tensors[values]):
                for new, old in enumerate(places, start):
                    view[pages[new // size], new % size] = view[pages[old // size], old % size]

    def _grow(self, pages: int) -> None:
        """One cache at a time, so that only one is ever held twice."""
        for name, port in self._ports.items():
            cache = self.tensors.get(name)
            if not cache or cache.get_shape()[0] < pages:  # a growth may have been interrupted
                shape = [pages, *_page_shape(port)]
                cache = self.tensors[name] = self._memory.grow(
                    port.get_element_type(), shape, cache
                )
            for request, names in self._readers:
                if name in names:
                    request.set_tensor(name, cache)

    def _copy_page(self, source: int, place: int) -> None:
        for cache in self.tensors.values():
            self._memory.copy_page(cache, source, place)


def _page_shape(port: ov.ConstOutput) -> list[int]:
    return [size.get_length() for size in list(port.get_partial_shape())[1:]]
