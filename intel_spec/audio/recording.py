"""Hours of sound, of which only the stretch that is asked for is in memory."""

import bisect
import itertools
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import UsageError

Samples = NDArray[np.float32]

_BYTES_IN_MEMORY = 1 << 22


class Recording(Protocol):
    """A recording is mono sound that can be sliced, as an array of samples can."""

    def __len__(self) -> int: ...

    def __getitem__(self, stretch: slice, /) -> Samples: ...


class Spooled:
    """This recording keeps its samples in a temporary file."""

    def __init__(self, blocks: Iterable[Samples]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for block in blocks:
            try:
                self._file.write(block.tobytes())
            except OSError as error:
                raise UsageError(
                    f"Cannot keep the sound in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with 230 MB free for each hour."
                ) from None
        self._length = self._file.tell() // 4

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, stretch: slice, /) -> Samples:
        start, end, _ = stretch.indices(self._length)
        self._file.seek(4 * start)
        return np.frombuffer(bytearray(self._file.read(4 * max(0, end - start))), np.float32)


class Excerpts:
    """This recording joins some ranges of another."""

    def __init__(self, whole: Recording, ranges: Sequence[tuple[int, int]]) -> None:
        self._whole, self._ranges = whole, ranges
        self._offsets = [0, *itertools.accumulate(end - start for start, end in ranges)]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, stretch: slice, /) -> Samples:
        start, end, _ = stretch.indices(len(self))
        parts = [np.zeros(0, np.float32)]
        first_range = bisect.bisect(self._offsets, start) - 1
        for n in range(first_range, bisect.bisect_left(self._offsets, end)):
            (first, last), shift = self._ranges[n], self._ranges[n][0] - self._offsets[n]
            parts.append(self._whole[max(first, start + shift) : min(last, end + shift)])
        return np.concatenate(parts)
