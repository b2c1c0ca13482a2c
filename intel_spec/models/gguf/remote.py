"""Reads the header of a GGUF file that lies elsewhere, by ranges of bytes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from intel_spec.models.gguf.file import GgufTensor, Part, read_gguf
from intel_spec.models.gguf.header import MAX_BYTES, CutShortError, Place, read_header
from intel_spec.models.readers.tensors import Floats, damaged
from intel_spec.models.storage.bundle import Json

Fetch = Callable[[Path, int, int], bytes]  # a part's bytes, from one offset up to another

_FIRST_BYTES = 1 << 18


@dataclass(frozen=True)
class _RemoteTensor(GgufTensor):
    """Its data are a placeholder. A config needs the values of a few small tensors only."""

    file: Path
    fetch: Callable[[], bytes]

    def floats(self) -> Floats:
        if self.data.size > MAX_BYTES:
            raise damaged(self.file, f"a tensor of its config has the shape {self.shape}")
        data = np.frombuffer(self.fetch(), np.uint8).reshape(self.data.shape)
        return GgufTensor.floats(replace(self, data=data))


def read_remote(sizes: Mapping[Path, int], fetch: Fetch) -> tuple[Json, dict[str, GgufTensor]]:
    """Takes the size of each part, and makes all the checks that a local file gets."""
    starts: dict[str, tuple[Path, int]] = {}

    def read_part(file: Path) -> Part:
        entries, places, size = _fetch_header(partial(fetch, file), sizes[file])
        starts.update({each.name: (file, size + each.begin) for each in places})
        return entries, places, np.broadcast_to(np.uint8(0), max(sizes[file] - size, 0))

    metadata, tensors = read_gguf(list(sizes), read_part)
    for name, each in tensors.items():
        file, begin = starts[name]
        own = partial(fetch, file, begin, begin + each.data.size)
        tensors[name] = _RemoteTensor(each.kind, each.shape, each.data, file, own)
    return metadata, tensors


def _fetch_header(fetch: Callable[[int, int], bytes], size: int) -> tuple[Json, list[Place], int]:
    """Nothing says how long a header is, so each try doubles what has come."""
    data, most = b"", min(size, MAX_BYTES)
    while True:
        if len(data) < most:
            data += fetch(len(data), min(max(2 * len(data), _FIRST_BYTES), most))
        try:
            return read_header(np.frombuffer(data, np.uint8))
        except CutShortError:
            if len(data) == most:
                raise
