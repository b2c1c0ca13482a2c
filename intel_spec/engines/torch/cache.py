"""Our preallocated keys and values, behind the one method that transformers' layers call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache


@dataclass(frozen=True)
class Window:
    """What a pass writes to and reads of each buffer, which is [slot * stride, head, size]."""

    slots: Tensor  # [batch]
    writes: Tensor  # [batch * width]
    stride: int
    bucket: int

    def write(self, buffer: Tensor, states: Tensor) -> None:
        """Takes [batch, head, width, size]."""
        # On the whole buffer, since HPU Graphs cannot capture a write into a view.
        buffer.index_copy_(0, self.writes, states.transpose(1, 2).flatten(0, 1).to(buffer.dtype))

    def read(self, buffer: Tensor) -> Tensor:
        """Gives [batch, head, bucket, size]."""
        by_slot = buffer.view(-1, self.stride, *buffer.shape[1:])[:, : self.bucket]
        return by_slot.index_select(0, self.slots).transpose(1, 2)


class ForeignCache(Cache):  # type: ignore[misc]
    """Models call `update`, and nothing else matters. Its base differs between releases."""

    is_compileable = False  # or some models would size their masks by asking it

    def __init__(self) -> None:
        self.layers: list[Any] = []

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 0  # only ever used for positions and masks, which the model is given


class Recorder(ForeignCache):
    """A cache that only notes each layer's keys and values, to learn their shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[int, tuple[Tensor, Tensor]] = {}  # by layer

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.states[layer_idx] = keys, values
        return keys, values


class LayerCache(ForeignCache):
    """It never looks at the layer's number, which would give each layer a graph of its own."""

    def __init__(self, window: Window, buffers: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._window, self._buffers = window, buffers

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._window.write(self._buffers[0], keys)
        self._window.write(self._buffers[1], values)
        return self._window.read(self._buffers[0]), self._window.read(self._buffers[1])


def move_rows(buffers: tuple[Tensor, ...], sources: Tensor, destinations: Tensor) -> None:
    for buffer in buffers:
        buffer.index_copy_(0, destinations, buffer.index_select(0, sources))


def additive_mask(seen: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Turns the host's [batch, token, key] of truths into what attention adds to its scores."""
    hidden = torch.from_numpy(~seen[:, None])
    mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
    return mask.to(device)
