"""This machine's processor: its features, and the cores that decoding should use."""

import math
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil
from archspec.cpu.detect import detected_info

from intel_spec.errors import UsageError

_SYS = Path("/sys")
_FEATURES = {
    "avx2": "avx2",
    "avx512": "avx512f",
    "avx512_vnni": "avx512_vnni",
    "avx512_bf16": "avx512_bf16",
    "amx": "amx_tile",
}
# OpenVINO's own rule for integer weights: fewer efficient cores only hold the others up.
_EFFICIENT_PER_PERFORMANCE_CORE = 4


def cpu_name() -> str:
    lines = _read(Path("/proc/cpuinfo")).splitlines()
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
    """Only Linux tells us the kinds of core. Elsewhere OpenVINO knows better, but for a mask."""
    return (_SYS / "devices/system/cpu").is_dir() or len(allowed_cpus()) < (os.cpu_count() or 1)


def default_threads() -> int:
    """Decoding takes a thread for each physical core that helps, within the process's limits."""
    return threads_on(decoding_cpus())


def threads_on(cpus: set[int]) -> int:
    return max(1, math.floor(min(count_cores(cpus), _quota())))


def has_several_sockets() -> bool:
    """Only those count that the process may use."""
    allowed = allowed_cpus()
    return len({frozenset(each & allowed) for each in _sockets() if each & allowed}) > 1


def uses_efficient_cores() -> bool:
    """Whether the default threads reach beyond the performance cores of a hybrid processor."""
    performance = performance_cpus()
    return bool(performance and decoding_cpus() - performance)


def numa_nodes() -> dict[int, set[int]]:
    folders = (_SYS / "devices/system/node").glob("node[0-9]*")
    nodes = {
        int(folder.name.removeprefix("node")): _cpu_list(folder / "cpulist") for folder in folders
    }
    return dict(sorted(nodes.items()))


def usable_nodes() -> list[int]:
    return [node for node, cpus in numa_nodes().items() if cpus & allowed_cpus()]


def bind_to_nodes(nodes: Iterable[int]) -> None:
    """Keeps every thread of the process on these NUMA nodes. Only Linux has any to name."""
    cpus = {cpu for node in nodes for cpu in numa_nodes()[node]} & allowed_cpus()
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cpus)


def claim_cores(threads: int | None, numa_node: int | None) -> int:
    """The number of threads to use. A node binds the whole process, and so its new memory."""
    if numa_node is not None:
        usable = usable_nodes()
        if sys.platform != "linux" or numa_node not in usable:
            raise UsageError(
                f"NUMA node {numa_node} is not open to this process. Use one of {usable}, "
                "or on Windows start the program with `start /node`."
            )
        bind_to_nodes([numa_node])
    if threads and threads > len(allowed_cpus()):
        raise UsageError(f"{threads} threads cannot run here. Use at most {len(allowed_cpus())}.")
    return threads or default_threads()


def decoding_cpus() -> set[int]:
    """These are one socket's performance cores, and its efficient ones if they are many."""
    allowed = allowed_cpus()
    cpus = max((allowed & each for each in _sockets()), key=len, default=allowed) or allowed
    performance = cpus & performance_cpus()
    if not performance:
        return cpus
    efficient = cpus & efficient_cpus()
    are_many = len(efficient) >= _EFFICIENT_PER_PERFORMANCE_CORE * count_cores(performance)
    return performance | efficient if are_many else performance


def performance_cpus() -> set[int]:
    """There are none unless the processor is hybrid."""
    return _cpu_list(_SYS / "devices/cpu_core/cpus")


def efficient_cpus() -> set[int]:
    """The low-power ones stay out, since they lie outside the L3 cache and far from the rest."""
    others = allowed_cpus() - performance_cpus()
    return {cpu for cpu in others if _cpu_file(cpu, "cache/index3").exists()}


def _sockets() -> list[set[int]]:
    """Each NUMA node grows to its whole package, which sub-NUMA clustering splits into several.

    Packages alone would not do, since a virtual machine may give each of its cores one.
    """
    return [
        node.union(*(_cpu_list(_cpu_file(cpu, "topology/core_siblings_list")) for cpu in node))
        for node in numa_nodes().values()
    ]


def count_cores(cpus: set[int]) -> int:
    siblings = {_read(_cpu_file(cpu, "topology/thread_siblings_list")) for cpu in cpus} - {""}
    return min(len(siblings) or psutil.cpu_count(logical=False) or len(cpus), len(cpus))


def _cpu_file(cpu: int, name: str) -> Path:
    return _SYS / f"devices/system/cpu/cpu{cpu}" / name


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
