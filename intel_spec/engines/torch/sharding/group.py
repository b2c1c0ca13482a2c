"""Joins a process to the others through torch.distributed."""

import datetime
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from intel_spec.engines.torch import gaudi
from intel_spec.engines.torch.shares import Rank
from intel_spec.errors import UsageError
from intel_spec.hardware.devices import Device

_BACKENDS = {"hpu": "hccl", "xpu": "xccl", "cpu": "gloo"}
# A rank may wait this long for another that reads or compiles. A death is noticed at once.
_PATIENCE = datetime.timedelta(hours=2)


def check_cards(device: Device, count: int) -> None:
    if not dist.is_available():
        raise UsageError("This build of torch has no torch.distributed. Drop tensor_parallel.")
    if dist.is_initialized():
        raise UsageError(
            "This process already belongs to a group of torch.distributed. "
            "Close the other sharded model, or load this one in a process of its own."
        )
    if device.kind == "cpu":
        return
    if (cards := torch.get_device_module(device.kind).device_count() - (device.index or 0)) < count:
        raise UsageError(
            f"tensor_parallel is {count}, and from {device.label} on there are only {cards} cards. "
            "Lower it, or make more cards visible."
        )


def join(device: Device, number: int, count: int, store: Path) -> tuple[Device, Rank]:
    """Takes the rank's card, and waits for all the others. They meet through a file."""
    if device.kind == "hpu":
        gaudi.take_card(number, count)
    elif device.kind == "xpu":
        device = replace(device, index=(device.index or 0) + number)
        torch.xpu.set_device(device.index)
    elif sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # or it would listen to the network
    dist.init_process_group(
        _BACKENDS[device.kind],
        init_method=store.as_uri(),
        rank=number,
        world_size=count,
        timeout=_PATIENCE,
    )
    is_lazy = device.kind == "hpu" and gaudi.is_lazy()
    return device, Rank(number, count, gaudi.add_up_lazily if is_lazy else _add_up)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _add_up(values: Tensor) -> Tensor:
    """Compilers know this form, which leaves its input alone."""
    collectives, group = torch.ops._c10d_functional, dist.group.WORLD
    assert group is not None
    total: Tensor = collectives.wait_tensor(collectives.all_reduce(values, "sum", group.group_name))
    return total
