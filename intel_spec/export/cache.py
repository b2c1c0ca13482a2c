"""The user's cache of models that were exported on first use."""

import os
import re
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from intel_spec.bundle import Bundle, open_bundle, write_manifest
from intel_spec.errors import ModelError
from intel_spec.export.job import Job, library_versions
from intel_spec.export.progress import say
from intel_spec.export.staging import staged


def cache_root() -> Path:
    chosen = os.environ.get("INTEL_SPEC_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("intel-spec", appauthor=False)


def export_once(job: Job) -> Bundle:
    name = re.sub(r"[^\w.-]", "_", Path(job.source.name).name)[:60]
    entry = cache_root() / "models" / f"{name}-{job.key}"
    if bundle := _open_if_whole(entry):
        return bundle
    with _wait_for_lock(entry):
        if bundle := _open_if_whole(entry):
            return bundle
        say(f"Exporting {job.source.name} into {entry}. Later runs reuse it.")
        with staged(entry) as folder:
            write_manifest(folder, {"target": job.run(folder), "libraries": library_versions()})
        return open_bundle(entry)


def _open_if_whole(entry: Path) -> Bundle | None:
    try:
        return open_bundle(entry)
    except ModelError:
        return None


def _wait_for_lock(entry: Path) -> FileLock:
    lock = FileLock(entry.with_name(f"{entry.name}.lock"))
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with lock.acquire(timeout=0):
            pass
    except Timeout:
        say(f"Waiting for another process that is exporting into {entry}.")
    except OSError as error:
        raise ModelError(
            f"Cannot write the cache {entry.parent}: {error.strerror}. "
            "Set INTEL_SPEC_CACHE to a folder that you can write."
        ) from error
    return lock
