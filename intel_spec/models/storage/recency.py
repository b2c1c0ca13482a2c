"""Notes when the entries of a store were last used, and drops the longest unused ones."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Entry:
    """An entry is a file of a store, whose time of change stands for its last use."""

    last_use: int  # in nanoseconds
    path: Path
    size: int


def mark_used(path: Path) -> None:
    """Takes a file or a folder. A store may be read-only, and serves all the same."""
    with contextlib.suppress(OSError):
        os.utime(path)


def entries_of(files: Iterable[Path]) -> list[Entry]:
    """The longest unused comes first."""
    found = []
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # another process has made room
            found.append(Entry((status := file.stat()).st_mtime_ns, file, status.st_size))
    return sorted(found)


def shrink(
    entries: list[Entry], most_bytes: float, is_in_use: Callable[[Path], bool] = lambda _: False
) -> bool:
    """Says whether they now fit. If those in use alone are too many, it drops none."""
    if (total := sum(each.size for each in entries)) <= most_bytes:
        return True
    idle = [each for each in entries if not is_in_use(each.path)]
    if total - sum(each.size for each in idle) > most_bytes:
        return False
    for each in idle:
        with contextlib.suppress(OSError):  # Windows refuses if a process has mapped it
            each.path.unlink(missing_ok=True)
            if (total := total - each.size) <= most_bytes:
                return True
    return False
