"""Grows a cache tensor, in host memory or on a GPU."""

from typing import Any

import openvino as ov


def grow_on_host(kind: ov.Type, shape: list[int], old: ov.Tensor | None) -> ov.Tensor:
    grown, held = ov.Tensor(kind, shape), old.shape[0] if old else 0
    grown.data[held:] = 0
    if old:
        grown.data[:held] = old.data
    return grown


def grow_on_device(context: ov.RemoteContext, kind: ov.Type, shape: list[int], old: Any) -> Any:
    """A host tensor would cross the bus in every pass."""
    grown = context.create_tensor(kind, ov.Shape(shape), {})
    if old:
        corners = ov.Coordinate([0] * len(shape)), ov.Coordinate(list(old.get_shape()))
        ov.RemoteTensor(grown, *corners).copy_from(old)
    return grown
