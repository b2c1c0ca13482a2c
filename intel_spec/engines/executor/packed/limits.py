"""Keeps the packed weights within their bound and their disk, and spares those that are in use."""

import contextlib
import math
import os
import shutil
import sys
from pathlib import Path
from typing import BinaryIO

from intel_spec.errors import UsageError
from intel_spec.models.storage.recency import Entry, entries_of, shrink
from intel_spec.progress import gigabytes

if sys.platform != "win32":
    import fcntl

VARIABLE = "INTEL_SPEC_PACKED_GB"
_DEFAULT_GIGABYTES = 30  # which hold any model that fits in a laptop's memory, and its draft
# A disk keeps the lesser of these free.
_SPARED_BYTES, _SPARED_SHARE = 2e9, 0.05


class NoRoomError(Exception):
    """This says why some weights get no file, and then what would cure that."""


def bound() -> float:
    """In bytes."""
    text = os.environ.get(VARIABLE, "").strip()
    with contextlib.suppress(ValueError):
        if 0 <= (size := float(text or _DEFAULT_GIGABYTES)) < math.inf:
            return size * 1e9
    raise UsageError(f"{VARIABLE} is {text!r}. It must be a number of gigabytes, 0 or more.")


def enforce(folder: Path) -> None:
    """The bound may have been lowered since the last entry was made."""
    with contextlib.suppress(OSError):
        entries = _entries(folder)
        held = sum(each.size for each in entries if is_held(each.path))
        shrink(entries, max(bound(), held), is_held)


def make_room(folder: Path, size: int) -> None:
    """Drops the longest unused entries until one of this size fits, or raises NoRoomError."""
    entries = _entries(folder)
    on_disk = sum(each.size for each in entries) + _usable_bytes(folder)
    if shrink(entries, min(bound(), on_disk) - size, is_held):
        return
    if on_disk < bound() and size <= bound():
        raise _too_full(size)
    others = " beside those in use" if size <= bound() else ""
    raise NoRoomError(
        f"{gigabytes(size)}{others} would pass its bound of {gigabytes(bound())}",
        f"Raise {VARIABLE}.",
    )


def check_disk(folder: Path, size: int) -> None:
    if size > _usable_bytes(folder):
        raise _too_full(size)


def hold(file: BinaryIO) -> None:
    """Marks an entry as in use for as long as a map of this file lives. Windows does so itself."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # without locks, a map still outlives the file's name
            fcntl.flock(file, fcntl.LOCK_SH)


def is_held(entry: Path) -> bool:
    try:
        if sys.platform == "win32":
            entry.rename(entry)  # which it refuses for a file that is mapped
        else:
            with entry.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError)
    return False


def _entries(folder: Path) -> list[Entry]:
    return entries_of(folder.glob("*.bin"))


def _usable_bytes(folder: Path) -> float:
    disk = shutil.disk_usage(folder)
    return disk.free - min(_SPARED_BYTES, _SPARED_SHARE * disk.total)


def _too_full(size: int) -> NoRoomError:
    return NoRoomError(
        f"{gigabytes(size)} more would leave its disk nearly full",
        "Free some space, or set INTEL_SPEC_CACHE to a folder on another disk.",
    )
