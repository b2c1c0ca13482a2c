"""A private folder of named entries, within a bound. The longest unused ones go first."""

import contextlib
import logging
import os
import sys
import tempfile
import time
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from intel_spec.errors import UsageError
from intel_spec.models.storage.recency import entries_of, shrink

logger = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]

_SUFFIX, _SUM_BYTES = ".prefix", 4
_READERS = 2


class EntryFolder:
    """Several processes may share one, since an entry appears whole and never changes."""

    def __init__(self, parent: Path, most_bytes: int) -> None:
        self.most_bytes, self._path = most_bytes, parent / "intel-spec-prefixes"
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            if sys.platform != "win32" and self._path.lstat().st_uid != os.geteuid():
                raise PermissionError(0, "it is another user's")
            self._path.chmod(0o700)
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise UsageError(
                f"Cannot keep prefixes in {self._path} ({error.strerror}). "
                "Name a prefix_dir of your own that you can write."
            ) from None
        self._writer = ThreadPoolExecutor(1, "prefixes")
        self._pending: set[str] = set()
        self._has_warned = False

    def names(self) -> set[str]:
        """Lists the entries that are there, or on their way."""
        return self._pending.copy() | {file.stem for file in self._path.glob(f"*{_SUFFIX}")}

    def read(self, name: str) -> Arrays | None:
        file = self._file(name)
        try:
            with file.open("rb") as handle:
                check, data = handle.read(_SUM_BYTES), handle.read()
            if check == _sum(name, data):
                return safetensors.numpy.load(data)
            logger.warning("%s is damaged, so that text is read again.", file)
            file.unlink()
        except FileNotFoundError:  # another process has made room
            pass
        except OSError as error:
            self._warn(error)
        return None

    def read_ahead(self, names: Sequence[str]) -> Iterator[Arrays | None]:
        """Reads and checks the next few while the caller uses one."""
        with ThreadPoolExecutor(_READERS) as pool:
            due = deque(pool.submit(self.read, name) for name in names[:_READERS])
            for number in range(_READERS, len(names) + _READERS):
                due.extend(pool.submit(self.read, name) for name in names[number : number + 1])
                yield due.popleft().result()

    def add(self, entries: Mapping[str, Arrays], used: Sequence[str]) -> None:
        """Writes in the background. Of the `used` names, the first will be kept longest."""
        self._pending.update(entries)
        self._writer.submit(self._write, dict(entries), used)

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def _write(self, entries: dict[str, Arrays], used: Sequence[str]) -> None:
        names = list(entries)
        try:
            self._touch(used)
            self._trim(sum(a.nbytes for arrays in entries.values() for a in arrays.values()))
            for name in names:
                data = safetensors.numpy.save(entries.pop(name))
                # Only its owner can read it. If it is left behind, it goes like any entry.
                handle, partial = tempfile.mkstemp(_SUFFIX, dir=self._path)
                with os.fdopen(handle, "wb") as file:
                    file.writelines([_sum(name, data), data])
                Path(partial).replace(self._file(name))
            self._touch(used)
            self._trim(0)
        except OSError as error:
            self._warn(error)
        finally:
            self._pending.difference_update(names)

    def _touch(self, names: Sequence[str]) -> None:
        now = time.time_ns()
        for age, name in enumerate(names):
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._file(name), ns=(now, now - 1000 * age))

    def _trim(self, needed: int) -> None:
        shrink(entries_of(self._path.glob(f"*{_SUFFIX}")), max(self.most_bytes - needed, 0))

    def _file(self, name: str) -> Path:
        return self._path / f"{name}{_SUFFIX}"

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            logger.warning("Cannot use the prefixes in %s (%s).", self._path, error.strerror)
        self._has_warned = True


def _sum(name: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_SUM_BYTES)
