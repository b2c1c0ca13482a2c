"""How the system says that its logical CPUs form cores, NUMA nodes and sockets."""

import ctypes
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

SYS = Path("/sys")
_CPU_SET = struct.Struct("<I8xH5B")  # the start of Windows' SYSTEM_CPU_SET_INFORMATION
_GROUP_CPUS = 64


@dataclass(frozen=True)
class Topology:
    """Sets of logical CPUs. They are empty where the system does not tell."""

    cores: list[set[int]]
    nodes: dict[int, set[int]]
    sockets: list[set[int]]
    performance: set[int]  # none unless the processor is hybrid
    # The others, but for the low-power ones, which lie outside the L3 cache and far from the rest.
    efficient: set[int]


class _CpuSet(NamedTuple):
    size: int
    group: int
    number: int  # like the next two, within its group
    core: int
    last_cache: int
    node: int
    speed_class: int


def read_topology() -> Topology:
    if sys.platform != "win32":
        return _of_linux()
    ask, size = ctypes.WinDLL("kernel32").GetSystemCpuSetInformation, ctypes.c_ulong()
    ask(None, 0, ctypes.byref(size), None, 0)
    ask(records := ctypes.create_string_buffer(size.value), size, ctypes.byref(size), None, 0)
    return of_windows(records.raw)


def of_windows(records: bytes) -> Topology:
    """Takes what GetSystemCpuSetInformation writes. It names no sockets, so nodes stand in."""
    cpus = {}
    while records:
        each = _CpuSet(*_CPU_SET.unpack_from(records))
        cpus[_GROUP_CPUS * each.group + each.number], records = each, records[each.size :]
    best = max((each.speed_class for each in cpus.values()), default=0)
    others = {cpu for cpu, each in cpus.items() if each.speed_class < best}
    performance = cpus.keys() - others if others else set()
    caches = {cpus[cpu].last_cache for cpu in performance}
    nodes = _grouped((each.node, cpu) for cpu, each in cpus.items())
    return Topology(
        [*_grouped(((each.group, each.core), cpu) for cpu, each in cpus.items()).values()],
        nodes,
        [*nodes.values()],
        performance,
        {cpu for cpu in others if cpus[cpu].last_cache in caches},
    )


def _of_linux() -> Topology:
    """A socket is a node with its whole package, which sub-NUMA clustering splits into several.

    Packages alone would not do, since a virtual machine may give each of its cores one.
    """
    cpus, nodes = _numbered("cpu"), _numbered("node")
    members = {number: _cpu_list(folder / "cpulist") for number, folder in nodes.items()}
    cores = {frozenset(_cpu_list(each / "topology/thread_siblings_list")) for each in cpus.values()}
    sockets = [
        node.union(
            *(_cpu_list(cpus[cpu] / "topology/core_siblings_list") for cpu in node & {*cpus})
        )
        for node in members.values()
    ]
    performance = _cpu_list(SYS / "devices/cpu_core/cpus")
    cached = {cpu for cpu, folder in cpus.items() if (folder / "cache/index3").exists()}
    return Topology(
        [*map(set, filter(None, cores))], members, sockets, performance, cached - performance
    )


def _numbered(kind: str) -> dict[int, Path]:
    folders = (SYS / "devices/system" / kind).glob(f"{kind}[0-9]*")
    return dict(sorted((int(folder.name.removeprefix(kind)), folder) for folder in folders))


def _grouped(pairs: Iterable[tuple[Key, int]]) -> dict[Key, set[int]]:
    groups = defaultdict(set)
    for key, cpu in pairs:
        groups[key].add(cpu)
    return dict(groups)


def _cpu_list(file: Path) -> set[int]:
    """As in 0-3,8."""
    spans = (list(map(int, part.split("-"))) for part in read_fact(file).split(",") if part)
    return {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}


def read_fact(file: Path) -> str:
    """Gives the text of a file of the system's, which is empty if that has none."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""
