"""This machine's processor: its features, and the cores that decoding should use."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil
from archspec.cpu.detect import detected_info

from intel_spec.errors import UsageError
from intel_spec.hardware import topology
from intel_spec.hardware.topology import read_fact, read_topology

_FEATURES = {
    "avx2": "avx2",
    "avx512": "avx512f",
    "avx512_vnni": "avx512_vnni",
    "avx512_bf16": "avx512_bf16",
    "amx": "amx_tile",
}
# OpenVINO's own rule for integer weights: fewer efficient cores only hold the others up.
_EFFICIENT_PER_PERFORMANCE_CORE = 4
_POWER_THROTTLING, _SPEED_NOT_THROTTLED = 4, (1, 1, 0)  # a version, what is set, and its value


def cpu_name() -> str:
    lines = read_fact(Path("/proc/cpuinfo")).splitlines()
    names = (line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def cpu_features() -> list[str]:
    flags = detected_info().features
    return [name for name, flag in _FEATURES.items() if flag in flags]


def allowed_cpus() -> set[int]:
    if sys.platform == "darwin":
        return set(range(os.cpu_count() or 1))
    return set(psutil.Process().cpu_affinity())


def chooses_threads() -> bool:
    """Where the system does not describe its cores, OpenVINO knows better, but for a mask."""
    return bool(read_topology().cores) or len(allowed_cpus()) < (os.cpu_count() or 1)


def default_threads() -> int:
    """Decoding takes a thread for each physical core that helps, within the process's limits."""
    return threads_on(decoding_cpus())


def threads_on(cpus: set[int]) -> int:
    return max(1, math.floor(min(count_cores(cpus), _quota())))


def has_several_sockets() -> bool:
    """Only those count that the process may use."""
    allowed = allowed_cpus()
    return len({frozenset(each & allowed) for each in read_topology().sockets} - {frozenset()}) > 1


def uses_efficient_cores() -> bool:
    """Whether the default threads reach beyond the performance cores of a hybrid processor."""
    performance = read_topology().performance
    return bool(performance and decoding_cpus() - performance)


def numa_nodes() -> dict[int, set[int]]:
    return read_topology().nodes


def usable_nodes() -> list[int]:
    return [node for node, cpus in numa_nodes().items() if cpus & allowed_cpus()]


def bind_to_nodes(nodes: Iterable[int]) -> None:
    """Keeps every thread of the process on these NUMA nodes. Only Linux can."""
    cpus = {cpu for node in nodes for cpu in numa_nodes()[node]} & allowed_cpus()
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cpus)


def claim_cores(threads: int | None, numa_node: int | None) -> int:
    """The number of threads to use. A node binds the whole process, and so its new memory."""
    if numa_node is not None:
        if sys.platform != "linux":
            raise UsageError("numa_node is for Linux. On Windows, start it with `start /node`.")
        if numa_node not in (usable := usable_nodes()):
            raise UsageError(
                f"NUMA node {numa_node} is not open to this process. Use one of {usable}."
            )
        bind_to_nodes([numa_node])
    if threads and threads > len(allowed_cpus()):
        raise UsageError(f"{threads} threads cannot run here. Use at most {len(allowed_cpus())}.")
    _keep_full_speed()
    return threads or default_threads()


def _keep_full_speed() -> None:
    """Windows moves a process without a window in front to the efficient cores, at a low clock."""
    if sys.platform == "win32":
        kernel, state = ctypes.WinDLL("kernel32"), (ctypes.c_uint32 * 3)(*_SPEED_NOT_THROTTLED)
        process = ctypes.c_void_p(-1)
        kernel.SetProcessInformation(process, _POWER_THROTTLING, state, ctypes.sizeof(state))


def decoding_cpus() -> set[int]:
    """These are one socket's performance cores, and its efficient ones if they are many."""
    allowed, whole = allowed_cpus(), read_topology()
    cpus = max((allowed & each for each in whole.sockets), key=len, default=allowed) or allowed
    performance, efficient = cpus & whole.performance, cpus & whole.efficient
    if not performance:
        return cpus
    are_many = len(efficient) >= _EFFICIENT_PER_PERFORMANCE_CORE * count_cores(performance)
    return performance | efficient if are_many else performance


def count_cores(cpus: set[int]) -> int:
    cores = sum(bool(core & cpus) for core in read_topology().cores)
    return min(cores or psutil.cpu_count(logical=False) or len(cpus), len(cpus))


def _quota() -> float:
    """The CPUs' worth of time that the cgroup allows."""
    root = topology.SYS / "fs/cgroup"
    own = read_fact(Path("/proc/self/cgroup")).rpartition("0::/")[2]
    limits = [
        read_fact(root / folder / "cpu.max").split() for folder in (Path(own), *Path(own).parents)
    ]
    limits.append([read_fact(root / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    shares = (int(each[0]) / int(each[1]) for each in limits if each and each[0].isdigit())
    return min(shares, default=math.inf)
