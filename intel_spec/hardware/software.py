"""The versions of the libraries and of a device's driver."""

import contextlib
import ctypes
import importlib.metadata
import sys
from pathlib import Path

from intel_spec.hardware.devices import Device, xpu_driver

_LIBRARIES = (
    *("openvino", "nncf", "torch", "transformers", "torchao"),
    *("habana-torch-plugin", "neural-compressor-pt"),
)
_DRIVER_PROPERTIES = {
    "gpu": ["DEVICE_ARCHITECTURE"],
    "npu": ["DEVICE_ARCHITECTURE", "NPU_DRIVER_VERSION", "NPU_COMPILER_VERSION"],
}
_CL_DEVICE_TYPE_GPU, _CL_DRIVER_VERSION, _MOST_HANDLES = 4, 0x102D, 16
_GAUDI_DRIVER = Path("/sys/module/habanalabs/version")


def library_versions() -> list[str]:
    versions = []
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return versions


def driver_versions(device: Device) -> list[str]:
    if device.kind == "xpu":
        return [f"driver {xpu_driver(device)}"]
    if device.kind == "hpu" and _GAUDI_DRIVER.exists():
        return [f"driver {_GAUDI_DRIVER.read_text().strip()}"]
    if device.kind not in _DRIVER_PROPERTIES:
        return []
    import openvino as ov

    core, found = ov.Core(), []
    for name in _DRIVER_PROPERTIES[device.kind]:
        with contextlib.suppress(RuntimeError):  # NPUW on a CPU has no driver to ask
            found.append(f"{name.lower()} {core.get_property(device.openvino_name, name)}")
    return found + _opencl_drivers() if device.kind == "gpu" else found


def _opencl_drivers() -> list[str]:
    """OpenVINO does not tell a GPU's driver, so this asks OpenCL, which its plugin has loaded."""
    try:
        opencl = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else "libOpenCL.so.1")
    except OSError:
        return []
    handles, versions = ctypes.c_void_p * _MOST_HANDLES, set()
    opencl.clGetPlatformIDs(_MOST_HANDLES, platforms := handles(), None)
    for platform in map(ctypes.c_void_p, filter(None, platforms)):
        kind = ctypes.c_uint64(_CL_DEVICE_TYPE_GPU)
        opencl.clGetDeviceIDs(platform, kind, _MOST_HANDLES, gpus := handles(), None)
        for gpu in map(ctypes.c_void_p, filter(None, gpus)):
            text = ctypes.create_string_buffer(256)
            opencl.clGetDeviceInfo(gpu, _CL_DRIVER_VERSION, ctypes.c_size_t(len(text)), text, None)
            versions.add(f"driver {text.value.decode(errors='replace')}")
    return sorted(versions)
