"""Finds the devices of this machine."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass

from intel_spec.environment import gaudi_chip, is_installed
from intel_spec.hardware.cpu import cpu_name

ABSENT_CURES = {
    "gpu": "Install the openvino extra and Intel's compute runtime; in Docker, pass /dev/dri.",
    "npu": "Install the openvino extra and Intel's NPU driver; in Docker, pass /dev/accel.",
    "hpu": "Run on a Gaudi with its software, as in docker/Dockerfile.gaudi.",
    "xpu": "Install PyTorch's XPU build and Intel's GPU driver.",
}
_INTEL = "vendor=0x8086"  # as in "GPU: vendor=0x8086 arch=v20.4.4"
_IRIS_XE_UNITS = 96  # the most execution units of any integrated graphics before Arc


@dataclass(frozen=True)
class Device:
    """One processor that can run a model."""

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
    return is_installed("openvino")


@functools.cache
def find_devices() -> tuple[Device, ...]:
    """Lists every device, the CPU first. It imports torch, which takes seconds."""
    return (find_cpu(), *find_openvino_devices(), *find_torch_devices())


def find_cpu() -> Device:
    return Device("cpu", None, cpu_name())


@functools.cache
def find_openvino_devices() -> tuple[Device, ...]:
    """Lists Intel's GPUs and NPUs, with graphics cards before integrated graphics."""
    if not has_openvino():
        return ()
    import openvino as ov

    core = ov.Core()
    cards: list[Device] = []
    others: list[Device] = []
    for label in core.available_devices:
        kind, _, number = label.lower().partition(".")
        ask = functools.partial(core.get_property, label)
        # OpenCL also lists other vendors' cards, which OpenVINO does not support.
        if kind != "npu" and not (kind == "gpu" and _INTEL in ask("DEVICE_ARCHITECTURE")):
            continue
        is_card = kind == "gpu" and ask("DEVICE_TYPE") == ov.properties.device.Type.DISCRETE
        # A driver may call an Arc "Intel(R) Graphics [0x7d55]", so its hardware has to tell.
        is_fast = (
            kind == "npu"
            or is_card
            or "GPU_HW_MATMUL" in ask("OPTIMIZATION_CAPABILITIES")
            or ask("GPU_EXECUTION_UNITS_COUNT") > _IRIS_XE_UNITS
        )
        device = Device(kind, int(number) if number else None, ask("FULL_DEVICE_NAME"), is_fast)
        (cards if is_card else others).append(device)
    return (*cards, *others)


def find_torch_devices() -> tuple[Device, ...]:
    """Lists the devices that only torch drives, and leaves a Gaudi free for other processes."""
    if not importlib.util.find_spec("torch"):
        return ()
    import torch

    devices = []
    if importlib.util.find_spec("habana_frameworks"):
        importlib.import_module("habana_frameworks.torch")
        # Counting takes no card. The bridge's get_device_name() would, until the process ends.
        if torch.get_device_module("hpu").is_available():
            devices.append(Device("hpu", None, gaudi_chip()))  # HABANA_VISIBLE_MODULES picks which
    if torch.xpu.is_available():
        numbers = range(torch.xpu.device_count())
        devices += [Device("xpu", number, torch.xpu.get_device_name(number)) for number in numbers]
    return tuple(devices)


def xpu_driver(device: Device) -> str:
    import torch

    return str(torch.xpu.get_device_properties(device.index).driver_version)
