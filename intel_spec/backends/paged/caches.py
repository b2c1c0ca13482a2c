"""Cache tensors, in host memory or on a GPU. Their first axis counts pages."""

from typing import Any

import openvino as ov


class HostMemory:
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
        if old:
            _pages(grown, 0, old.get_shape()[0]).copy_from(old)
        return grown

    def copy_page(self, cache: Any, source: int, place: int) -> None:
        _pages(cache, place, place + 1).copy_from(_pages(cache, source, source + 1))


def _pages(cache: Any, begin: int, end: int) -> Any:
    page = list(cache.get_shape())[1:]
    corners = ov.Coordinate([begin, *[0] * len(page)]), ov.Coordinate([end, *page])
    return ov.RemoteTensor(cache, *corners)
