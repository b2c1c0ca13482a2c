"""Finds the devices of this machine."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass

import torch

from intel_spec.backends.cpu import cpu_name

ABSENT_CURES = {
    "gpu": "Install the openvino extra and Intel's compute runtime; in Docker, pass /dev/dri.",
    "npu": "Install the openvino extra and Intel's NPU driver; in Docker, pass /dev/accel.",
    "hpu": "Run on a Gaudi with its software, as in docker/Dockerfile.gaudi.",
    "xpu": "Install PyTorch's XPU build and Intel's GPU driver.",
}


@dataclass(frozen=True)
class Device:
    kind: str
    index: int | None  # None where the engine does not number them
    name: str
    is_fast: bool = True  # whether `auto` prefers it to the CPU

    @property
    def label(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    @property
    def openvino_name(self) -> str:
        return self.label.upper().replace(":", ".")


def has_openvino() -> bool:
    return importlib.util.find_spec("openvino") is not None


@functools.cache
def find_devices() -> tuple[Device, ...]:
    return (Device("cpu", None, cpu_name()), *_openvino_devices(), *_torch_devices())


def _openvino_devices() -> list[Device]:
    if not has_openvino():
        return []
    import openvino as ov

    core, devices = ov.Core(), []
    for label in core.available_devices:
        kind, _, number = label.lower().partition(".")
        if kind not in ("gpu", "npu"):
            continue
        name = str(core.get_property(label, "FULL_DEVICE_NAME"))
        # OpenCL also lists other vendors' cards, and graphics older than Arc lose to the CPU.
        is_fast = kind == "npu" or any(family in name for family in ("Arc", "Data Center GPU"))
        devices.append(Device(kind, int(number) if number else None, name, is_fast))
    return sorted(devices, key=lambda device: "dGPU" not in device.name)


def _torch_devices() -> list[Device]:
    devices = []
    if importlib.util.find_spec("habana_frameworks"):
        importlib.import_module("habana_frameworks.torch")
        hpu = torch.get_device_module("hpu")
        if hpu.is_available():  # a process gets one card, which HABANA_VISIBLE_MODULES chooses
            devices.append(Device("hpu", None, hpu.get_device_name()))
    if torch.xpu.is_available():
        numbers = range(torch.xpu.device_count())
        devices += [Device("xpu", number, torch.xpu.get_device_name(number)) for number in numbers]
    return devices
