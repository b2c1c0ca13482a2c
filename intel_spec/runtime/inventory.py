"""Lists what the user's cache holds, by the names of the models, and removes it.

The cache may have been set to a folder with other files. So only what has the place and the name
of one of our entries counts, and no link is followed.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from intel_spec.engines.executor.packed.limits import is_held
from intel_spec.engines.executor.packed.store import sources_of
from intel_spec.environment import cache_root
from intel_spec.errors import ModelError, UsageError
from intel_spec.models.storage.bundle import GGUF_POINTER, MANIFEST, read_json

_KEY = "[0-9a-f]{16}"
# A suffix marks work that is unfinished.
_NAMED = re.compile(rf"\.?(?P<entry>(?P<name>.*)-{_KEY})(?P<suffix>\.(partial|healing|removed))?")
_PACKED = re.compile(r"[0-9a-f]{24}\.bin")
_OF_MODELS = {"models": "export", "drafts": "draft", "gguf": "tokenizer"}
# Each of these folders is listed as one item: what it holds, and how its entries are named.
_OTHERS = {
    "text": ("text for training", _KEY),
    "compiled": ("compiled graphs", r"[\w.-]+-(\d+\.\d+[\w.-]*|unknown)"),
    "slim": ("layers of VIA-SD", r"[0-9a-f]{24}\.json"),
    "tuned": ("timings", rf"{_KEY}\.(json|txt|\w+\+\w+)"),
    "habits": ("habits of models", rf"{_KEY}\.json"),
    "listings": ("names of files", r"[0-9a-f]{40}\.json"),
    "verified": ("checksums", "[0-9a-f]{32}"),
}
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/(?:snapshots/[^/]+/(.+\.gguf$))?")


@dataclass(frozen=True)
class Item:
    """An item is one thing that the cache holds. Those of one model share its name."""

    name: str
    kind: str
    paths: tuple[Path, ...]
    size: int
    last_use: float  # in seconds since the epoch


def list_items() -> list[Item]:
    """The most recently used comes first."""
    items = []
    for folder, kind in _OF_MODELS.items():
        for entry in _entries(folder, _NAMED):
            items.append(_item(_name_of(entry), _kind_of(entry, kind), [entry]))
    for entry in _entries("packed", _PACKED):
        items.append(_item(_owner_of(entry), "packed weights", [entry]))
    for folder, (kind, pattern) in _OTHERS.items():
        if entries := _entries(folder, re.compile(pattern)):
            items.append(_item(folder, kind, entries))
    return sorted(items, key=lambda item: -item.last_use)


def remove(items: list[Item]) -> None:
    """Removes none of them if a process is using or writing one."""
    names = {path: item.name for item in items for path in item.paths}
    for path, name in names.items():
        if path.parent.name == "packed" and is_held(path):
            raise UsageError(f"{name} is loaded by a running process. End that, and try again.")
    locks = {lock: name for path, name in names.items() if (lock := _lock_of(path))}
    try:
        with contextlib.ExitStack() as held:
            for lock in locks:
                held.enter_context(FileLock(lock, timeout=0))
            for path in names:
                _delete(path)
    except Timeout as error:
        name = locks[Path(error.lock_file)]
        raise UsageError(f"Another process is writing {name}. Wait for it.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot remove {error.filename}: {error.strerror}. Check who owns the cache."
        ) from None


def _entries(folder: str, pattern: re.Pattern[str]) -> list[Path]:
    parent = cache_root() / folder
    try:
        found = [] if parent.is_symlink() else sorted(parent.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UsageError(f"Cannot read {parent}: {error.strerror}. Check its owner.") from None
    return [each for each in found if pattern.fullmatch(each.name) and not each.is_symlink()]


def _item(name: str, kind: str, paths: list[Path]) -> Item:
    statuses = [status for path in paths for status in _statuses(path)]
    last_use = max((each.st_mtime for each in statuses), default=0)
    return Item(name, kind, tuple(paths), sum(each.st_size for each in statuses), last_use)


def _statuses(path: Path) -> Iterator[os.stat_result]:
    inner = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for each in path, *inner:
        with contextlib.suppress(OSError):  # another process has removed it
            yield each.lstat()


def _name_of(entry: Path) -> str:
    """Gives the model that a folder of the cache was made from, as `-m` would name it."""
    with contextlib.suppress(ModelError, LookupError, TypeError):
        if entry.parent.name == "gguf":
            return _hub_name(read_json(entry / GGUF_POINTER)["files"][0])
        return str(read_json(entry / MANIFEST)["target"]["source"])
    found = _NAMED.fullmatch(entry.name)
    return found["name"] if found else entry.name


def _kind_of(entry: Path, kind: str) -> str:
    if (found := _NAMED.fullmatch(entry.name)) and found["suffix"]:
        return f"unfinished {kind}"
    with contextlib.suppress(ModelError, LookupError, TypeError):
        return f"{read_json(entry / MANIFEST)['target']['quantization']['weight_format']} {kind}"
    return kind


def _owner_of(packed: Path) -> str:
    """The first config is the model's own, and a second that of a head's target."""
    if not (sources := sources_of(packed)):
        return packed.stem
    folder = next((each for each in sources if each.name == "config.json"), sources[0]).parent
    is_ours = folder.parent.parent == cache_root().resolve()
    return _name_of(folder) if is_ours else _hub_name(str(folder))


def _hub_name(path: str) -> str:
    """A path outside the hub's cache stays as it is."""
    if not (found := _IN_HUB_CACHE.search(Path(path).as_posix())):
        return path
    return f"{found[1]}/{found[2]}" + (f":{found[3]}" if found[3] else "")


def _lock_of(path: Path) -> Path | None:
    """An export holds it while it writes the entry."""
    if not (found := _NAMED.fullmatch(path.name)):
        return None
    lock = path.with_name(f"{found['entry']}.lock")
    return lock if lock.is_file() and not lock.is_symlink() else None


def _delete(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if (found := _NAMED.fullmatch(path.name)) and not found["suffix"]:
        # If this is cut short, no one takes the rest for a whole entry.
        if (doomed := path.with_name(f".{path.name}.removed")).exists():
            shutil.rmtree(doomed)
        path = path.rename(doomed)
    shutil.rmtree(path)
