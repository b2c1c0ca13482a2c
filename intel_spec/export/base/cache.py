"""The user's cache of whatever is slow to make."""

import contextlib
import hashlib
import importlib.metadata
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from intel_spec.environment import DISTRIBUTIONS, cache_root
from intel_spec.models.storage.bundle import open_bundle
from intel_spec.models.storage.recency import mark_used
from intel_spec.models.storage.room import CURE
from intel_spec.models.storage.staging import staged
from intel_spec.models.storage.writing import WriteError
from intel_spec.progress import say

_LIBRARIES = (
    *DISTRIBUTIONS,
    *("openvino", "openvino-tokenizers", "optimum", "optimum-intel", "nncf"),
    *("transformers", "tokenizers", "torch"),
)
_GENERATION = 4  # raise it when a fix changes what is cached, so that nothing older is reused


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def make_key(*facts: Any) -> str:
    """Other libraries may make something else of the same facts, so their versions count too."""
    text = json.dumps([_GENERATION, library_versions(), facts])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def cache_entry(kind: str, name: str, key: str) -> Path:
    readable = re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII)[:60]
    return cache_root() / kind / f"{readable}-{key}"


def build_once(
    entry: Path, build: Callable[[Path], None], is_whole: Callable[[Path], bool]
) -> Path:
    """Of two processes that want one entry, the second waits for the first."""
    if not is_whole(entry):
        with _lock(entry):
            if not is_whole(entry):
                shutil.rmtree(entry, ignore_errors=True)
                with staged(entry) as folder:
                    build(folder)
    mark_used(entry)
    return entry


def is_whole_bundle(entry: Path) -> bool:
    try:
        return bool(open_bundle(entry).manifest)
    except OSError:  # ours, or that of a cache that is closed to us
        return False


def _lock(entry: Path) -> FileLock:
    lock = FileLock(entry.with_name(f"{entry.name}.lock"))
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with lock.acquire(timeout=0):
            pass
    except Timeout:
        say(f"Waiting for another process that is writing {entry}.")
    except OSError as error:
        raise WriteError(
            f"Cannot write the cache {entry.parent}: {error.strerror}. {CURE}"
        ) from error
    return lock
