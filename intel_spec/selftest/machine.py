"""Describes the machine for a bug report, and keeps its owner out of it."""

import contextlib
import getpass
import platform
import re
from pathlib import Path

import psutil

from intel_spec.environment import own_version
from intel_spec.hardware import cpu
from intel_spec.hardware.devices import Device
from intel_spec.hardware.software import driver_versions, library_versions

_WORD = r"[^\\/\s:,'\"]+"
_FOLDERS = re.compile(rf"(?<![\w.])(?:[A-Za-z]:[\\/]|~?/|\\\\)(?:{_WORD}(?: {_WORD})*[\\/])+")


def describe_machine(device: Device) -> dict[str, str]:
    versions = [f"Python {platform.python_version()}", *library_versions()]
    memory = psutil.virtual_memory().total / 2**30
    return {
        "intel-spec": own_version(),
        "System": f"{platform.system()} {platform.release()}, {memory:.0f} GiB",
        "CPU": f"{cpu.cpu_name()} ({', '.join(cpu.cpu_features()) or 'no features of note'})",
        "Libraries": ", ".join(versions),
        "Device": ", ".join([f"{device.label}: {device.name}", *driver_versions(device)]),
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
