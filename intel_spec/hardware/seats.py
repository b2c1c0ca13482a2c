"""Says on which cores each of the executor's threads runs, where the cores are not all alike."""

import sys
from typing import NamedTuple

from intel_spec.hardware import cpu
from intel_spec.hardware.topology import read_topology

# An efficient core multiplies half as many numbers at once. Threads that finish early take over the
# work of others, which makes up for any error in this.
_PERFORMANCE_SPEED, _EFFICIENT_SPEED = 2, 1
# From this size of weights on, a second socket's memory should outweigh the slower waiting.
_BYTES_FOR_ALL_SOCKETS = 8e9


class Seat(NamedTuple):
    """One thread's cores, its speed against the other threads, and the node that holds its rows."""

    cpus: frozenset[int]
    speed: int = 1
    node: int = 0


def threads_for(weight_bytes: int) -> int:
    """Gives the default for a model of this size."""
    if weight_bytes < _BYTES_FOR_ALL_SOCKETS or not cpu.has_several_sockets():
        return cpu.default_threads()
    return cpu.threads_on(cpu.allowed_cpus())


def seats_for(threads: int) -> tuple[Seat, ...]:
    """Gives none where the system may as well place the threads."""
    if sys.platform != "linux":  # where alone the executor binds its threads
        return ()
    allowed, whole = cpu.allowed_cpus(), read_topology()
    if cpu.has_several_sockets() and threads > cpu.count_cores(cpu.decoding_cpus()):
        nodes = [frozenset(whole.nodes[node] & allowed) for node in cpu.usable_nodes()]
        cpus = [Seat(own, node=number) for number, own in enumerate(nodes) for _ in own]
        return tuple(cpus[place * len(cpus) // threads] for place in range(threads))
    if not (performance := whole.performance & allowed):
        return ()
    fast, efficient = cpu.count_cores(performance), whole.efficient & allowed
    if not fast < threads <= fast + len(efficient):
        return ()
    return (
        *[Seat(frozenset(performance), _PERFORMANCE_SPEED)] * fast,
        *[Seat(frozenset(efficient), _EFFICIENT_SPEED)] * (threads - fast),
    )
