"""Puts an export into a folder whole or not at all, and leaves other files where they are."""

import contextlib
import gc
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from intel_spec.errors import UsageError
from intel_spec.models.storage.bundle import DRAFT_FOLDER, MANIFEST
from intel_spec.models.storage.contents import exported_files, in_the_way, listed_files
from intel_spec.models.storage.writing import writing

_INNER_WORK = ".intel_spec.partial"
# In the work folder. The swap has not happened for as long as _REPLACED is there.
_NEW, _REPLACED, _DISCARDED, _JOURNAL = "new", "replaced", "discarded", "incoming.json"
_OLD = "old"  # where earlier releases put the whole folder between their two renames
_LONGEST_NAME_BYTES = 255
_SWAP_SECONDS = 10


@contextlib.contextmanager
def staged(
    destination: Path,
    replaceable: Callable[[Path], set[str]] = exported_files,
    inside: bool = False,
) -> Iterator[Path]:
    """Yields an empty folder, whose files replace an earlier export's if the block succeeds.

    The work lies in a hidden folder beside the destination, or `inside` it, where the next run
    finds what a killed one left.
    """
    work = destination / _INNER_WORK if inside else _work_beside(destination)
    with writing(destination):
        recover(destination)
    with writing(destination), _claimed(work, destination, wait=0):
        try:
            _undo(work, destination)
            (work / _NEW).mkdir()
            with writing(destination):  # while the files that fill the disk are still there
                yield work / _NEW
                _flush(work / _NEW)
            gc.collect()  # Windows cannot move a file that a discarded model still maps
            if destination.exists():
                _swap(work, destination, replaceable(destination))
            else:
                (work / _NEW).rename(destination)
        finally:
            _undo(work, destination)


def recover(path: Path) -> None:
    """Puts the earlier bundle back if an export was killed while it replaced that."""
    path = Path(os.path.realpath(path))
    for destination in [path, path.parent] if path.name == DRAFT_FOLDER else [path]:
        for work in destination / _INNER_WORK, _work_beside(destination):
            if any(os.path.exists(work / name) for name in (_REPLACED, _OLD)):  # noqa: PTH110
                with writing(destination), _claimed(work, destination, wait=_SWAP_SECONDS):
                    _undo(work, destination)


def is_vacant(destination: Path) -> bool:
    return all(each.name == _INNER_WORK for each in destination.iterdir())


def _work_beside(destination: Path) -> Path:
    name = f".{destination.name}.partial"
    if len(encoded := os.fsencode(name)) > _LONGEST_NAME_BYTES:
        name = f".{hashlib.sha256(encoded).hexdigest()}.partial"
    return destination.parent / name


@contextlib.contextmanager
def _claimed(work: Path, destination: Path, wait: float) -> Iterator[None]:
    lock = FileLock(work / "lock", timeout=wait)
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(
            f"Another export is writing {destination}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):  # another export may have moved in already
            (work / "lock").unlink(missing_ok=True)
            work.rmdir()


def _swap(work: Path, destination: Path, replaceable: set[str]) -> None:
    """All that goes has gone before anything comes, so no reader finds a mixture of the two."""
    new, incoming = work / _NEW, _files(work / _NEW)
    for name in incoming:
        if name not in replaceable and os.path.lexists(destination / name):
            raise in_the_way(destination / name)
        if (folder := (destination / name).parent).is_file():
            raise in_the_way(folder)
    staying = listed_files(new) - set(incoming)  # of a model that is saved onto itself
    outgoing = sorted(replaceable - staying, key=_order, reverse=True)
    with (work / _JOURNAL).open("w", encoding="utf-8") as journal:
        json.dump({name: _identity(new / name) for name in incoming}, journal)
        journal.flush()
        os.fsync(journal.fileno())
    (work / _REPLACED).mkdir()
    for name in outgoing:
        _move(name, destination, work / _REPLACED)
    for name in incoming:
        _move(name, new, destination)
    (work / _REPLACED).rename(work / _DISCARDED)


def _undo(work: Path, destination: Path) -> None:
    """Takes back a swap that was cut short, and clears the work. It may be cut short itself."""
    if (work / _OLD).exists():
        if not destination.exists():
            (work / _OLD).rename(destination)
        else:
            _put_back(work / _OLD, destination, exported_files(work / _OLD))
            shutil.rmtree(work / _OLD)
    if (work / _REPLACED).exists():
        if (work / _JOURNAL).exists():
            for name, identity in json.loads((work / _JOURNAL).read_bytes()).items():
                has_come = not (work / _NEW / name).exists() and (destination / name).is_file()
                if has_come and _identity(destination / name) == identity:
                    _move(name, destination, work / _NEW)
        _put_back(work / _REPLACED, destination, set())
        (work / _REPLACED).rename(work / _DISCARDED)
    (work / _JOURNAL).unlink(missing_ok=True)
    for name in _NEW, _DISCARDED:
        shutil.rmtree(work / name, ignore_errors=True)


def _put_back(folder: Path, destination: Path, leaving: set[str]) -> None:
    for name in _files(folder):
        if name not in leaving and not os.path.lexists(destination / name):
            _move(name, folder, destination)


def _move(name: str, source: Path, destination: Path) -> None:
    (destination / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(destination / name)
    for folder in Path(name).parents[:-1]:
        with contextlib.suppress(OSError):  # unless it holds other files
            (source / folder).rmdir()


def _files(folder: Path) -> list[str]:
    files = (each for each in folder.rglob("*") if each.is_symlink() or each.is_file())
    return sorted((file.relative_to(folder).as_posix() for file in files), key=_order)


def _order(name: str) -> tuple[bool, bool, str]:
    """Without its manifest and its config, no library takes a part of a bundle for the whole."""
    return name == "config.json", name == MANIFEST, name


def _identity(file: Path) -> list[int]:
    """Tells a file that a swap brought from one that its owner has put there since."""
    return [file.stat().st_size, file.stat().st_mtime_ns]


def _flush(folder: Path) -> None:
    """Without this, a power cut could keep the rename and lose the data."""
    for name in _files(folder):
        with (folder / name).open("r+b") as handle:
            os.fsync(handle.fileno())
