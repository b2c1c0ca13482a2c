"""Describes the machine for a bug report, and keeps its owner out of it."""

import contextlib
import getpass
import importlib.metadata
import platform
import re
from pathlib import Path

import psutil

from intel_spec.backends.hardware import cpu
from intel_spec.backends.hardware.devices import Device
from intel_spec.environment import own_version

_LIBRARIES = (
    *("openvino", "nncf", "torch", "transformers", "torchao"),
    *("habana-torch-plugin", "neural-compressor-pt"),
)
_DRIVER_PROPERTIES = {"npu": ["NPU_DRIVER_VERSION", "NPU_COMPILER_VERSION"], "gpu": []}
_WORD = r"[^\\/\s:,'\"]+"
_FOLDERS = re.compile(rf"(?<![\w.])(?:[A-Za-z]:[\\/]|~?/|\\\\)(?:{_WORD}(?: {_WORD})*[\\/])+")


def describe_machine(device: Device) -> dict[str, str]:
    versions = [f"Python {platform.python_version()}"]
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    memory = psutil.virtual_memory().total / 2**30
    return {
        "intel-spec": own_version(),
        "System": f"{platform.system()} {platform.release()}, {memory:.0f} GiB",
        "CPU": f"{cpu.cpu_name()} ({', '.join(cpu.cpu_features()) or 'no features of note'})",
        "Libraries": ", ".join(versions),
        "Device": ", ".join([f"{device.label}: {device.name}", *_driver(device)]),
    }


def anonymous(text: str) -> str:
    """Another library's error may quote paths, and with them the names of a user or a host."""
    text = _FOLDERS.sub(".../", text.replace(str(Path.home()), "/home"))
    names = [platform.node()]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", "...", text)
    return text


def _driver(device: Device) -> list[str]:
    if device.kind == "xpu":
        import torch

        return [f"driver {torch.xpu.get_device_properties(device.index).driver_version}"]
    if device.kind not in ("gpu", "npu"):
        return []
    import openvino as ov

    core, found = ov.Core(), []
    for name in "DEVICE_ARCHITECTURE", *_DRIVER_PROPERTIES[device.kind]:
        with contextlib.suppress(RuntimeError):  # NPUW on a CPU has no driver to ask
            found.append(f"{name.lower()} {core.get_property(device.openvino_name, name)}")
    return found
