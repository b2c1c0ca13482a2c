"""Spreads packed weights over NUMA nodes, so that each thread has its rows in its own memory."""

import contextlib
import itertools
import logging
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from intel_spec.engines.executor.packed.packing import Packed
from intel_spec.hardware.memory import free_memory
from intel_spec.hardware.seats import Seat
from intel_spec.models.layers.description import Description
from intel_spec.progress import gigabytes

logger = logging.getLogger(__name__)


def spread(packed: Packed, description: Description, seats: Sequence[Seat]) -> Packed:
    """Linux puts a page on the node that first writes it, so each node copies its own parts."""
    nodes = [list(own) for _, own in itertools.groupby(seats, lambda seat: seat.node)]
    if len(nodes) < 2 or sys.platform != "linux":
        return packed
    if (size := packed.blob.size) > free_memory():
        logger.warning(
            "The weights (%s) are more than the free memory, so the sockets read one shared copy, "
            "which is slower. Free some memory, or choose one node with numa_node.",
            gigabytes(size),
        )
        return packed
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel may have no huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)  # one would hold the rows of several nodes
    blob, matrices = np.frombuffer(memory, np.uint8), sorted(set(_matrices(packed, description)))
    edges = np.cumsum([0, *(sum(seat.speed for seat in own) for own in nodes)]).tolist()

    def copy(node: int) -> None:
        os.sched_setaffinity(0, nodes[node][0].cpus)
        for start, length in matrices:
            begin, end = (start + length * each // edges[-1] for each in edges[node : node + 2])
            blob[begin:end] = packed.blob[begin:end]

    with ThreadPoolExecutor(len(nodes)) as pool:
        list(pool.map(copy, range(len(nodes))))
    ends = [0, *(start + length for start, length in matrices)]
    for begin, end in zip(ends, [*(start for start, _ in matrices), size], strict=True):
        blob[begin:end] = packed.blob[begin:end]
    return replace(packed, blob=blob)


def _matrices(packed: Packed, description: Description) -> Iterator[tuple[int, int]]:
    """Yields the place and the size of each matrix, and of each expert in a stack."""
    for linear in description.matrices:
        start, size = packed.matrix(linear)["weights"], packed.matrix_bytes(linear)
        for expert in range(*linear.stack or [1]):
            yield start + expert * size, size
