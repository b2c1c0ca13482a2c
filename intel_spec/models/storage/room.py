"""Finds another place for what a model needs on disk, if the cache is full or read-only."""

import atexit
import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from intel_spec.environment import cache_moved_to, cache_root
from intel_spec.errors import summarize
from intel_spec.hardware.memory import free_memory
from intel_spec.models.storage.writing import WriteError, writing
from intel_spec.progress import gigabytes

logger = logging.getLogger(__name__)

T = TypeVar("T")

CURE = "Set INTEL_SPEC_CACHE to a folder that you can write, on a disk with room."
# This one lies in memory, so it serves when the only disk is full, and in a read-only container.
_IN_MEMORY = "/dev/shm"

_passing_folders: dict[str, Path] = {}  # by their parents


def made_where_possible(what: str, kind: str, size: float, make: Callable[[], T]) -> T:
    """`make` writes about `size` bytes into the folder `kind` of what `cache_root` then names."""
    folder = cache_root() / kind
    if not (cause := _obstacle(folder, size)):
        try:
            return make()
        except WriteError as error:  # a quota, or another writer
            cause = summarize(error.__cause__ or error)
    failure = f"Cannot keep {what} in {folder} ({cause})"
    if not (root := _passing_root(size)):
        raise WriteError(f"{failure}, nor in a temporary folder. {CURE}")
    logger.warning("%s, so %s serves until this process ends. %s", failure, root, CURE)
    with cache_moved_to(root):
        return make()


def existing_or_writable(what: str, folder: Path) -> Path:
    """Gives a folder of the cache that another library fills, or a passing one in its place."""
    if os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises inside a folder that is closed to us
        return folder
    name = folder.relative_to(cache_root())
    return made_where_possible(what, name.parts[0], 0, lambda: cache_root() / name)


def passing_folder(files: dict[str, str]) -> Path:
    """Writes these texts, by their names, into a folder that goes when the process ends."""
    if not (root := _passing_root(sum(map(len, files.values())))):
        raise WriteError("No temporary folder has room. Set TMPDIR to one that you can write.")
    with writing(root):
        folder = Path(tempfile.mkdtemp(dir=root))
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    return folder


def is_passing(path: Path) -> bool:
    return any(map(path.is_relative_to, _passing_folders.values()))


def _obstacle(folder: Path, size: float) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        Path(tempfile.mkdtemp(dir=folder)).rmdir()
        free = shutil.disk_usage(folder).free
    except OSError as error:
        return str(error.strerror)
    return f"it needs {gigabytes(size)}, and {gigabytes(free)} are free" if size >= free else None


def _passing_root(size: float) -> Path | None:
    parents = [_IN_MEMORY] if Path(_IN_MEMORY).is_dir() and size < free_memory() else []
    with contextlib.suppress(FileNotFoundError):  # none of the usual folders can be written
        parents.insert(0, tempfile.gettempdir())
    for parent in parents:
        if not _obstacle(Path(parent), size):
            if parent not in _passing_folders:
                _passing_folders[parent] = Path(tempfile.mkdtemp(prefix="intel-spec-", dir=parent))
                atexit.register(_remove, _passing_folders[parent], os.getpid())
            return _passing_folders[parent]
    return None


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
