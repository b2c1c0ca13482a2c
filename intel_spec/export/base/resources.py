"""Refuses work that will not fit, before it starts."""

import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from intel_spec.errors import UsageError
from intel_spec.hardware.memory import memory_limit
from intel_spec.models.storage.writing import nearest_existing
from intel_spec.progress import gigabytes, say

PROCESS_BYTES = 1 << 30  # Python with torch, transformers and OpenVINO
_OVERRIDE = "--no-resource-check tries anyway"


def check_resources(memory: Mapping[str, float], disk: Mapping[Path, float], refuse: bool) -> None:
    """`memory` is by step, and the steps run one after another. `disk` is by folder."""
    step, peak = max(memory.items(), key=lambda item: item[1])
    peak += PROCESS_BYTES
    say(
        f"This needs about {gigabytes(peak)} of memory and {gigabytes(sum(disk.values()))} of disk."
    )
    if not refuse:
        return
    if peak > memory_limit():
        raise UsageError(
            f"{step} needs about {gigabytes(peak)} of memory, and this machine has "
            f"{gigabytes(memory_limit())}. Use a ready OpenVINO export or a larger machine; "
            f"{_OVERRIDE}."
        )
    needed: Counter[int] = Counter()
    for folder, size in disk.items():
        existing = nearest_existing(folder)
        needed[device := existing.stat().st_dev] += round(size)
        if needed[device] > (free := shutil.disk_usage(existing).free):
            raise UsageError(
                f"The disk that holds {folder} has {gigabytes(free)} free, and the export needs "
                f"about {gigabytes(needed[device])} there. Free some space; {_OVERRIDE}."
            )
