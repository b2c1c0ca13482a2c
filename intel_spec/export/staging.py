"""Makes a folder appear whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from intel_spec.errors import ModelError, UsageError, summarize

_NEARLY_FULL_BYTES = 1 << 20


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the destination's place if the block succeeds.

    The work lies in a hidden sibling, where the next run finds and clears what a killed one left.
    """
    work = destination.with_name(f".{destination.name}.partial")
    new, old = work / "new", work / "old"
    with _claimed(work, destination):
        try:
            _recover(old, destination)
            shutil.rmtree(new, ignore_errors=True)
            new.mkdir()
            yield new
            _flush(new)
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        except Exception as error:
            # Libraries report a full disk in many ways, and OpenVINO as a bare stream error.
            if shutil.disk_usage(work).free < _NEARLY_FULL_BYTES:
                raise ModelError(
                    f"The disk that holds {destination} is full. Free space, or export elsewhere."
                ) from error
            if not isinstance(error, ModelError) and (
                isinstance(error, OSError) or "iostream error" in str(error)
            ):
                raise _unwritable(destination, error) from error
            raise
        finally:
            _recover(old, destination)
            shutil.rmtree(new, ignore_errors=True)


@contextlib.contextmanager
def _claimed(work: Path, destination: Path) -> Iterator[None]:
    lock = FileLock(work / "lock", timeout=0)
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(
            f"Another export is writing {destination}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise _unwritable(destination, error) from error
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):  # another export may have moved in already
            (work / "lock").unlink(missing_ok=True)
            work.rmdir()


def _recover(old: Path, destination: Path) -> None:
    """Puts the earlier folder back if the swap was cut short, and drops it if not."""
    if old.exists() and not destination.exists():
        old.rename(destination)
    shutil.rmtree(old, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Without this, a power cut could keep the rename and lose the data."""
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())


def _unwritable(destination: Path, error: Exception) -> ModelError:
    return ModelError(
        f"Cannot write {destination} ({summarize(error)}). "
        "Check its permissions and the free disk space, or export elsewhere."
    )
