"""This machine's processor: its features, and the cores that decoding should use."""

import math
import os
import platform
import sys
from pathlib import Path

import psutil
import torch

from intel_spec.errors import UsageError

_SYS = Path("/sys")
_FEATURES = {
    "avx2": "_is_avx2_supported",
    "avx512": "_is_avx512_supported",
    "avx512_vnni": "_is_vnni_supported",
    "avx512_bf16": "_is_avx512_bf16_supported",
    "amx": "_is_amx_tile_supported",
}


def cpu_name() -> str:
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    names = (line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def cpu_features() -> list[str]:
    return [name for name, test in _FEATURES.items() if getattr(torch.cpu, test, bool)()]


def allowed_cpus() -> set[int]:
    if sys.platform == "darwin":
        return set(range(os.cpu_count() or 1))
    return set(psutil.Process().cpu_affinity())


def default_threads() -> int:
    """One for each physical performance core of one NUMA node, within the process's limits."""
    cpus = allowed_cpus()
    cpus = cpus & _cpu_list(_SYS / "devices/cpu_core/cpus") or cpus
    cpus = max((cpus & node for node in numa_nodes().values()), key=len, default=cpus) or cpus
    siblings = (_SYS / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
    cores = len(set(map(_read, siblings)) - {""}) or psutil.cpu_count(logical=False) or len(cpus)
    return max(1, math.floor(min(cores, len(cpus), _quota())))


def numa_nodes() -> dict[int, set[int]]:
    folders = (_SYS / "devices/system/node").glob("node[0-9]*")
    nodes = {
        int(folder.name.removeprefix("node")): _cpu_list(folder / "cpulist") for folder in folders
    }
    return dict(sorted(nodes.items()))


def claim_cores(threads: int | None, numa_node: int | None) -> int:
    """The number of threads to use. A node binds the whole process, and so its new memory."""
    if numa_node is not None:
        usable = {
            node: cpus for node, each in numa_nodes().items() if (cpus := each & allowed_cpus())
        }
        if sys.platform != "linux" or numa_node not in usable:
            raise UsageError(
                f"NUMA node {numa_node} is not open to this process. Use one of {list(usable)}, "
                "or on Windows start the program with `start /node`."
            )
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, usable[numa_node])
    if threads and threads > len(allowed_cpus()):
        raise UsageError(f"{threads} threads cannot run here. Use at most {len(allowed_cpus())}.")
    return threads or default_threads()


def _quota() -> float:
    """The CPUs' worth of time that the cgroup allows."""
    root = _SYS / "fs/cgroup"
    own = _read(Path("/proc/self/cgroup")).rpartition("0::/")[2]
    limits = [
        _read(root / folder / "cpu.max").split() for folder in (Path(own), *Path(own).parents)
    ]
    limits.append([_read(root / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    shares = (int(each[0]) / int(each[1]) for each in limits if each and each[0].isdigit())
    return min(shares, default=math.inf)


def _cpu_list(file: Path) -> set[int]:
    """As in 0-3,8."""
    spans = (list(map(int, part.split("-"))) for part in _read(file).split(",") if part)
    return {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
