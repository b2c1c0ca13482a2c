"""Names the true cause when a folder cannot be written."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from intel_spec.environment import cache_root
from intel_spec.errors import IntelSpecError, ModelError, summarize

_NEARLY_FULL_BYTES = 1 << 20
# Libraries in Rust and C++ pass on only the system's words.
_FULL_WORDS = ("No space left on device", "Disk quota exceeded", "not enough space on the disk")
# All that OpenVINO and torch say when a write fails. They then delete the file.
_STREAM_WORDS = ("iostream error", "iostream stream error", "file write failed")


class WriteError(ModelError):
    """A failure to write, which already names its folder and its cause."""


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.exists(each))  # noqa: PTH110


def has_too_long_name(path: Path) -> bool:
    """Asks the file system, which would not say so of a name inside a folder that is absent."""
    existing = nearest_existing(path)
    for each in path, *(existing / part for part in path.parts):
        try:
            each.lstat()
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return True
    return False


def check_name(destination: Path) -> None:
    if has_too_long_name(destination):
        raise WriteError(
            f"Cannot write {destination}: its name is too long for the file system. "
            "Choose a shorter one."
        )


@contextlib.contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Finds a failure to write behind whatever a library, or an error of ours, has made of it."""
    check_name(destination)
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        if message := _explain(error, destination):
            raise WriteError(message) from error
        raise


def _explain(error: Exception, destination: Path) -> str | None:
    chain: list[BaseException] = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    text, is_ours = " ".join(map(str, chain)), isinstance(chain[-1], IntelSpecError)
    if is_ours:
        return None
    reported = next((words for words in _FULL_WORDS if words in text), None)
    full = [
        folder
        for folder in (destination, cache_root())
        if shutil.disk_usage(nearest_existing(folder)).free < _NEARLY_FULL_BYTES
    ]
    folder = full[0] if full else destination
    other = "set INTEL_SPEC_CACHE" if folder.is_relative_to(cache_root()) else "write elsewhere"
    failure = f"Cannot write {folder} ({reported or summarize(chain[-1])})."
    if reported or full:
        return f"{failure} The disk that holds {folder} is full. Free space, or {other}."
    if any(words in text for words in _STREAM_WORDS):
        return f"{failure} Its disk is probably full. Free space, or {other}."
    if isinstance(error, OSError) and not isinstance(error, IntelSpecError):
        return f"{failure} Check its permissions and that no program has it open, or {other}."
    return None
