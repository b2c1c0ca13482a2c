"""Keeps packed weights in the user's cache, where every process maps the same pages.

An entry is one file: the blob, its index as JSON, the index's length, and a sum of all before it.
"""

import contextlib
import errno
import hashlib
import itertools
import json
import logging
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock

from intel_spec.engines.executor.packed import limits
from intel_spec.engines.executor.packed.packing import ALIGNMENT, LAYOUT_VERSION, Packed, Packer
from intel_spec.environment import cache_root, own_version
from intel_spec.errors import ModelError
from intel_spec.hardware.memory import free_memory
from intel_spec.kernels.arithmetic import Bytes
from intel_spec.models.readers.tensors import map_open_file
from intel_spec.models.storage.bundle import Json
from intel_spec.models.storage.recency import mark_used
from intel_spec.models.storage.room import CURE, is_passing
from intel_spec.progress import gigabytes, say

logger = logging.getLogger(__name__)

_WORD = 8
_PARTIAL = "partial"
_MOST_INDEX_BYTES = 1 << 24
_WRITTEN_AT_ONCE = 4 << 20  # bytes
_SUMMED_AT_ONCE = 8 << 20  # words


def kept(sources: Sequence[Path], variant: object, plan: Callable[[], Packer]) -> Packed:
    """Maps the entry for these files, and first makes it if it is absent, stale or damaged."""
    if any(map(is_passing, sources)):
        return _unkept(plan())
    paths = [str(file.resolve()) for file in sources]
    name = hashlib.sha256(repr((paths, variant)).encode()).hexdigest()[:24]
    entry = cache_root() / "packed" / f"{name}.bin"
    stamps = [[file.stat().st_size, file.stat().st_mtime_ns] for file in sources]
    key = {"layout": LAYOUT_VERSION, "release": own_version(), "paths": paths, "stamps": stamps}
    mark_used(entry)
    limits.enforce(entry.parent)
    if packed := _open(entry, key):
        return packed
    packer = plan()
    if not limits.bound():
        return _unkept(packer)
    try:
        return _make(entry, key, packer)
    except ModelError:  # of the weights, and not of the cache
        raise
    except limits.NoRoomError as error:
        cause, cure = error.args
    except OSError as error:
        cause, cure = error.strerror, CURE
    logger.warning(
        "Cannot keep the packed weights in %s (%s), so each start will pack them again. %s",
        *(entry.parent, cause, cure),
    )
    return _unkept(packer)


def sources_of(entry: Path) -> list[Path]:
    """Lists the files that an entry was packed from. A damaged one has none."""
    packed = _map(entry)
    return list(map(Path, packed.index.get("key", {}).get("paths", ()))) if packed else []


def in_passing_file(packer: Packer) -> Packed:
    """For weights that need not last, and may be more than the memory holds."""
    try:
        cache_root().mkdir(parents=True, exist_ok=True)
        limits.check_disk(cache_root(), packer.size)
        with tempfile.TemporaryFile(dir=cache_root()) as file:
            file.writelines(block.data for block in _in_blocks(packer.pieces()))
            file.flush()
            return Packed(map_open_file(file), packer.index)
    except ModelError:  # of the weights, and not of the cache
        raise
    except limits.NoRoomError as error:
        cause = error.args[0]
    except OSError as error:
        cause = error.strerror
    logger.warning(
        "Cannot use a file in %s (%s), so the packed weights take %s of memory. %s",
        *(cache_root(), cause, gigabytes(packer.size), CURE),
    )
    return in_memory(packer)


def in_memory(packer: Packer) -> Packed:
    memory = np.empty(packer.size + ALIGNMENT, np.uint8)
    blob, done = memory[-memory.ctypes.data % ALIGNMENT :][: packer.size], 0
    for piece in packer.pieces():
        blob[done : done + piece.size] = piece
        done += piece.size
    return Packed(blob, packer.index)


def _unkept(packer: Packer) -> Packed:
    if packer.size < free_memory():
        return in_memory(packer)
    say(
        f"The packed weights ({gigabytes(packer.size)}) are more than the free memory, so they "
        f"need a file in {cache_root()} while the model runs."
    )
    return in_passing_file(packer)


def _make(entry: Path, key: Json, packer: Packer) -> Packed:
    folder = entry.parent
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if packed := _open(entry, key):  # another process has made it meanwhile
            return packed
        for useless in entry, folder / _PARTIAL:  # a process that was killed leaves the second
            useless.unlink(missing_ok=True)
        _remove_orphans(folder)
        index = _index_of(packer, key)
        limits.make_room(folder, size := packer.size + index.size + _WORD)
        say(
            f"Keeping a packed copy of the weights ({gigabytes(size)}) in {folder}, which "
            f"{limits.VARIABLE} bounds to {gigabytes(limits.bound())}."
        )
        _write(entry, packer, index)
        if packed := _open(entry, key):  # under the lock, or the next writer might drop it
            return packed
    raise OSError(errno.EIO, "it does not read back")


def _index_of(packer: Packer, key: Json) -> Bytes:
    text = json.dumps(packer.index | {"key": key}).encode()
    text += b" " * (-len(text) % _WORD)
    return np.frombuffer(text + len(text).to_bytes(_WORD, "little"), np.uint8)


def _write(entry: Path, packer: Packer, index: Bytes) -> None:
    """It needs no flush: if a power cut loses a part, the sum shows that."""
    partial, total = entry.with_name(_PARTIAL), 0
    try:
        with partial.open("wb") as file:
            for block in _in_blocks(itertools.chain(packer.pieces(), [index])):
                file.write(block.data)
                total += _sum(block)
            file.write((total % 2**64).to_bytes(_WORD, "little"))
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)


def _in_blocks(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """Linux maps a new file in huge pages, which read faster, only if each write covers them."""
    block, filled = np.empty(_WRITTEN_AT_ONCE, np.uint8), 0
    for piece in pieces:
        for part in np.split(piece, range(block.size - filled, piece.size, block.size)):
            block[filled : (filled := filled + part.size)] = part
            if filled == block.size:
                yield block
                filled = 0
    yield block[:filled]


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
            limits.hold(file)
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
        if not ((paths := sources_of(entry)) and all(map(os.path.exists, paths))):
            with contextlib.suppress(OSError):
                entry.unlink()
