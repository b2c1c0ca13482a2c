"""Keeps packed weights in the user's cache, where every process maps the same pages.

An entry is one file: the blob, its index as JSON, the index's length, and a sum of all before it.
"""

import contextlib
import hashlib
import json
import logging
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock

from intel_spec.engines.executor.packed.packing import ALIGNMENT, LAYOUT_VERSION, Packed, Packer
from intel_spec.environment import cache_root, own_version
from intel_spec.kernels.arithmetic import Bytes
from intel_spec.models.readers.tensors import map_open_file
from intel_spec.models.storage.bundle import Json
from intel_spec.models.storage.writing import writing

logger = logging.getLogger(__name__)

_WORD = 8
_MOST_INDEX_BYTES = 1 << 24
_SUMMED_AT_ONCE = 8 << 20  # words


def kept(sources: Sequence[Path], variant: object, plan: Callable[[], Packer]) -> Packed:
    """Maps the entry for these files, and first makes it if it is absent, stale or damaged."""
    paths = [str(file.resolve()) for file in sources]
    name = hashlib.sha256(repr((paths, variant)).encode()).hexdigest()[:24]
    entry = cache_root() / "packed" / f"{name}.bin"
    stamps = [[file.stat().st_size, file.stat().st_mtime_ns] for file in sources]
    key = {"layout": LAYOUT_VERSION, "release": own_version(), "paths": paths, "stamps": stamps}
    if packed := _open(entry, key):
        return packed
    packer = plan()
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.parent / "lock"):
            if packed := _open(entry, key):  # another process has made it meanwhile
                return packed
            _remove_orphans(entry.parent)
            _write(entry, packer, key)
        if packed := _open(entry, key):
            return packed
        cause = "it does not read back"
    except OSError as error:
        cause = str(error.strerror)
    logger.warning(
        "Cannot keep the packed weights in %s (%s), so each start will pack them again. "
        "Set INTEL_SPEC_CACHE to a folder that you can write, on a disk with room.",
        *(entry.parent, cause),
    )
    return in_memory(packer)


def in_passing_file(packer: Packer) -> Packed:
    """For weights that need not last, and may be more than the memory holds."""
    with writing(cache_root()):
        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_root()) as file:
            file.writelines(piece.data for piece in packer.pieces())
            file.flush()
            return Packed(map_open_file(file), packer.index)


def in_memory(packer: Packer) -> Packed:
    memory = np.empty(packer.size + ALIGNMENT, np.uint8)
    blob, done = memory[-memory.ctypes.data % ALIGNMENT :][: packer.size], 0
    for piece in packer.pieces():
        blob[done : done + piece.size] = piece
        done += piece.size
    return Packed(blob, packer.index)


def _write(entry: Path, packer: Packer, key: Json) -> None:
    """It needs no flush: if a power cut loses a part, the sum shows that."""
    text = json.dumps(packer.index | {"key": key}).encode()
    text += b" " * (-len(text) % _WORD)
    index = np.frombuffer(text + len(text).to_bytes(_WORD, "little"), np.uint8)
    partial, total = entry.with_name("partial"), 0
    try:
        with partial.open("wb") as file:
            for pieces in packer.pieces(), [index]:
                for piece in pieces:
                    file.write(piece.data)
                    total += _sum(piece)
            file.write((total % 2**64).to_bytes(_WORD, "little"))
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)


def _open(entry: Path, key: Json) -> Packed | None:
    if not (packed := _map(entry)) or packed.index.get("key") != key:
        return None
    # Summing also brings every page in, which the first pass would otherwise wait for.
    summed, step = packed.blob[:-_WORD], _SUMMED_AT_ONCE * _WORD
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        total = sum(pool.map(_sum, (summed[at : at + step] for at in range(0, summed.size, step))))
    return packed if total % 2**64 == _sum(packed.blob[-_WORD:]) else None


def _map(entry: Path) -> Packed | None:
    try:
        with entry.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length = min(int.from_bytes(memory[-2 * _WORD : -_WORD], "little"), _MOST_INDEX_BYTES)
        index = dict(json.loads(memory[-2 * _WORD - length : -2 * _WORD]))
    except (OSError, ValueError, TypeError):
        return None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return None if len(memory) % _WORD else Packed(np.frombuffer(memory, np.uint8), index)


def _sum(data: Bytes) -> int:
    return int(data.view(np.uint64).sum())


def _remove_orphans(folder: Path) -> None:
    """Each entry is as large as its model, so it goes when the model has gone."""
    for entry in folder.glob("*.bin"):
        packed = _map(entry)
        paths = packed.index.get("key", {}).get("paths") if packed else None
        del packed
        if not (paths and all(map(os.path.exists, paths))):
            with contextlib.suppress(OSError):
                entry.unlink()
