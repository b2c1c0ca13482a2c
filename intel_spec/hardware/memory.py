"""How much memory this process may take, also in a container."""

import contextlib
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(RuntimeError):  # Windows tells only if its performance counters are on
        limits[0] += psutil.swap_memory().total
    for file in map(Path, _CGROUP_LIMITS):
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return int(min(limits))


def free_memory() -> int:
    return min(
        psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss
    )
