"""The versions of the libraries and of a device's driver."""

import contextlib
import importlib.metadata
from pathlib import Path

from intel_spec.backends.hardware.devices import Device

_LIBRARIES = (
    *("openvino", "nncf", "torch", "transformers", "torchao"),
    *("habana-torch-plugin", "neural-compressor-pt"),
)
_DRIVER_PROPERTIES = {
    "gpu": ["GPU_DRIVER_VERSION"],
    "npu": ["NPU_DRIVER_VERSION", "NPU_COMPILER_VERSION"],
}
_GAUDI_DRIVER = Path("/sys/module/habanalabs/version")


def library_versions() -> list[str]:
    versions = []
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return versions


def driver_versions(device: Device) -> list[str]:
    if device.kind == "xpu":
        import torch

        return [f"driver {torch.xpu.get_device_properties(device.index).driver_version}"]
    if device.kind == "hpu" and _GAUDI_DRIVER.exists():
        return [f"driver {_GAUDI_DRIVER.read_text().strip()}"]
    if device.kind not in _DRIVER_PROPERTIES:
        return []
    import openvino as ov

    core, found = ov.Core(), []
    for name in "DEVICE_ARCHITECTURE", *_DRIVER_PROPERTIES[device.kind]:
        with contextlib.suppress(RuntimeError):  # NPUW on a CPU has no driver to ask
            found.append(f"{name.lower()} {core.get_property(device.openvino_name, name)}")
    return found
