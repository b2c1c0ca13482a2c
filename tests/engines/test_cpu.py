"""The choice of cores, on made-up copies of Linux's /sys and of Windows' records."""

import itertools
import os
import struct

import pytest
import torch

from intel_spec.engines.openvino import config as ov_config
from intel_spec.hardware import cpu, topology
from intel_spec.hardware.cpu import (
    cpu_features,  # before the fixture `plain_cpu` hides AMX
)
from intel_spec.hardware.devices import Device
from intel_spec.hardware.seats import seats_for, threads_for
from intel_spec.routing.options import LoadOptions
from intel_spec.serving import replicas

CPUS = "devices/system/cpu"


def span(first, count):
    return f"{first}-{first + count - 1}"


def hybrid(performance, efficient, low_power, threads_per_core=2):
    big = performance * threads_per_core
    count = big + efficient + low_power
    files = {
        "devices/cpu_core/cpus": span(0, big),
        "devices/system/node/node0/cpulist": span(0, count),
    }
    for n in range(count):
        siblings = span(n - n % threads_per_core, threads_per_core) if n < big else str(n)
        files[f"{CPUS}/cpu{n}/topology/thread_siblings_list"] = siblings
        files[f"{CPUS}/cpu{n}/topology/core_siblings_list"] = span(0, count)
        if n < big + efficient:
            files[f"{CPUS}/cpu{n}/cache/index3/level"] = "3"
    return files


def server(cores, per_socket, per_node):
    files = {
        f"devices/system/node/node{n}/cpulist": span(n * per_node, per_node)
        for n in range(cores // per_node)
    }
    for n in range(cores):
        files[f"{CPUS}/cpu{n}/topology/thread_siblings_list"] = str(n)
        files[f"{CPUS}/cpu{n}/topology/core_siblings_list"] = span(n - n % per_socket, per_socket)
    return files


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns the mask of allowed CPUs, which binding changes."""

    def make(files, allowed=None):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        mask = set(allowed or range(sum("thread_siblings" in name for name in files)))
        monkeypatch.setattr(topology, "SYS", tmp_path)
        monkeypatch.setattr(cpu, "allowed_cpus", mask.copy)
        monkeypatch.setattr(
            os, "sched_setaffinity", lambda _, cpus: mask.intersection_update(cpus), raising=False
        )
        return mask

    return make


def scheduling(**asked):
    config, _ = ov_config.plugin_config(Device("cpu", None, "cpu"), LoadOptions(**asked))
    return config.get("INFERENCE_NUM_THREADS"), config.get("SCHEDULING_CORE_TYPE")


SIBLINGS = {
    f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}"
    for n in range(16)
}
NODES = {
    "devices/system/node/node0/cpulist": "0-3,8-11",
    "devices/system/node/node1/cpulist": "4-7,12-15",
}


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({}, range(16), 8),
        (NODES, range(16), 4),
        (NODES, [3, 4, 5, 6], 3),
        ({"devices/cpu_core/cpus": "0-1,8-9"}, range(16), 2),
        ({"devices/cpu_core/cpus": "0-1,8-9"}, [4, 5, 6], 3),
        ({"fs/cgroup/cpu.max": "250000 100000"}, range(16), 2),
        ({"fs/cgroup/cpu.max": "max 100000"}, range(16), 8),
        (
            {
                "fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            range(16),
            1,
        ),
    ],
)
def test_threads_follow_cores_nodes_masks_and_quotas(machine, files, allowed, threads):
    machine(SIBLINGS | files, allowed)
    assert cpu.default_threads() == threads


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(hybrid(2, 8, 2), ("10", "ANY_CORE"), id="Core Ultra 155U"),
        pytest.param(hybrid(2, 8, 0), ("10", "ANY_CORE"), id="Core i7-1355U"),
        pytest.param(hybrid(6, 8, 2), ("6", "PCORE_ONLY"), id="Core Ultra 155H"),
        pytest.param(hybrid(4, 0, 4, 1), ("4", "PCORE_ONLY"), id="Core Ultra 258V"),
        pytest.param(hybrid(2, 6, 2), ("2", "PCORE_ONLY"), id="low-power cores do not count"),
        pytest.param(server(24, 12, 4), ("12", "PCORE_ONLY"), id="three nodes in each socket"),
        pytest.param(server(24, 12, 12), ("12", "PCORE_ONLY"), id="one node in each socket"),
        pytest.param(server(8, 1, 8), ("8", "PCORE_ONLY"), id="a virtual socket for each core"),
    ],
)
def test_openvino_gets_the_cores_that_help(machine, files, expected):
    machine(files)
    assert scheduling() == expected


@pytest.mark.parametrize(
    ("performance", "efficient", "low_power", "threads_per_core", "expected"),
    [
        pytest.param(2, 8, 2, 2, ("10", "ANY_CORE"), id="Core Ultra 155U"),
        pytest.param(6, 8, 2, 2, ("6", "PCORE_ONLY"), id="Core Ultra 155H"),
        pytest.param(4, 0, 4, 1, ("4", "PCORE_ONLY"), id="Core Ultra 258V"),
        pytest.param(2, 6, 2, 2, ("2", "PCORE_ONLY"), id="low-power cores do not count"),
        pytest.param(8, 0, 0, 2, ("8", "PCORE_ONLY"), id="no hybrid"),
    ],
)
def test_windows_gets_the_same_cores(
    monkeypatch, performance, efficient, low_power, threads_per_core, expected
):
    big = performance * threads_per_core
    count, records = big + efficient + low_power, b""
    for n in range(count):
        core, cache = n - n % threads_per_core if n < big else n, 0 if n < big + efficient else n
        records += struct.pack("<3IH5B13x", 32, 0, 256 + n, 0, n, core, cache, 0, n < big)
    monkeypatch.setattr(cpu, "read_topology", lambda: topology.of_windows(records))
    monkeypatch.setattr(cpu, "allowed_cpus", lambda: set(range(count)))
    monkeypatch.setattr(cpu, "_quota", lambda: count)
    assert scheduling() == expected


def seating(threads):
    """Gives each run of equal seats as its length, its CPUs, its speed and its node."""
    runs = itertools.groupby(seats_for(threads))
    return [(len(list(run)), span(min(s.cpus), len(s.cpus)), s.speed, s.node) for s, run in runs]


@pytest.mark.parametrize(
    ("files", "allowed", "threads", "expected"),
    [
        (hybrid(2, 8, 2), None, 10, [(2, "0-3", 2, 0), (8, "4-11", 1, 0)]),
        (hybrid(6, 8, 2), None, 9, [(6, "0-11", 2, 0), (3, "12-19", 1, 0)]),
        pytest.param(hybrid(6, 8, 2), None, 6, [], id="performance cores alone"),
        pytest.param(hybrid(2, 8, 2), None, 14, [], id="more threads than cores"),
        pytest.param(hybrid(2, 8, 2), range(4, 12), 8, [], id="efficient cores alone"),
        (server(24, 12, 12), None, 24, [(12, "0-11", 1, 0), (12, "12-23", 1, 1)]),
        (server(8, 4, 2), None, 8, [(2, span(2 * n, 2), 1, n) for n in range(4)]),
        (server(24, 12, 12), range(16), 16, [(12, "0-11", 1, 0), (4, "12-15", 1, 1)]),
        (server(24, 12, 12), None, 14, [(7, "0-11", 1, 0), (7, "12-23", 1, 1)]),
        pytest.param(server(24, 12, 4), None, 12, [], id="one socket's worth"),
        pytest.param(server(8, 1, 8), None, 8, [], id="a virtual socket for each core"),
    ],
)
def test_threads_get_seats_where_the_cores_differ(machine, files, allowed, threads, expected):
    machine(files, allowed)
    assert seating(threads) == expected


def test_only_a_large_model_takes_every_socket(machine):
    machine(server(24, 12, 4))
    assert (threads_for(2e9), threads_for(20e9)) == (12, 24)
    machine(server(24, 12, 4), range(12))
    assert threads_for(20e9) == 12


def test_a_named_node_or_count_wins(machine):
    mask = machine(server(24, 12, 4))
    assert scheduling(threads=20) == ("20", "ANY_CORE")
    assert scheduling(numa_node=1) == ("4", "PCORE_ONLY")
    assert mask == {4, 5, 6, 7}


def test_without_a_topology_openvino_chooses_unless_there_is_a_mask(machine, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 14)
    machine({}, range(14))
    assert scheduling() == (None, None)
    assert scheduling(threads=3) == ("3", "ANY_CORE")
    machine({}, [5])
    assert scheduling() == ("1", "PCORE_ONLY")


@pytest.mark.parametrize(
    ("rank", "count", "cpus", "threads"),
    [
        (0, 1, range(24), 12),
        (1, 2, range(12, 24), 12),
        (4, 6, range(16, 20), 4),
        (11, 12, range(20, 24), 4),
    ],
)
def test_replicas_share_all_the_nodes(machine, rank, count, cpus, threads):
    mask = machine(server(24, 12, 4))
    assert cpu.claim_cores(None, replicas.take_nodes(rank, count)) == threads
    assert mask == set(cpus)


def test_the_features_are_those_that_torch_finds():
    found = {
        "avx2": torch.cpu._is_avx2_supported(),
        "avx512": torch.cpu._is_avx512_supported(),
        "avx512_vnni": torch.cpu._is_vnni_supported(),
        "avx512_bf16": torch.cpu._is_avx512_bf16_supported(),
        "amx": torch.cpu._is_amx_tile_supported(),
    }
    assert cpu_features() == [name for name, is_there in found.items() if is_there]
