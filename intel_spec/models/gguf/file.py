"""Opens a GGUF file, with its other parts if it is split, and checks every tensor's place."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path

import gguf
import numpy as np

from intel_spec.errors import ModelError
from intel_spec.kernels.arithmetic import Bytes
from intel_spec.models.gguf.header import Place, read_header
from intel_spec.models.gguf.quants import QUANTS
from intel_spec.models.readers.tensors import Floats, damaged, map_file
from intel_spec.models.storage.bundle import Json

_KINDS = {quant.number: kind for kind, quant in QUANTS.items()}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")

Part = tuple[Json, list[Place], Bytes]  # a file's metadata, its tensors, and all after its header


@dataclass(frozen=True)
class GgufTensor:
    """A tensor as it lies in a GGUF file."""

    kind: str
    shape: tuple[int, ...]  # with the rows first
    data: Bytes  # [rows, bytes]

    def floats(self) -> Floats:
        """The gguf package needs no compiled kernels, but lacks the newest types."""
        try:
            values = gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.kind])
        except (KeyError, NotImplementedError):
            values = QUANTS[self.kind].matrix(self.data).floats()
        return np.asarray(values, np.float32).reshape(self.shape)


def parts_of(file: Path) -> list[Path]:
    """Any part of a split file names them all."""
    if not (found := _PART.fullmatch(file.name)):
        return [file]
    names = (f"{found[1]}-{n + 1:05}-of-{found[2]}.gguf" for n in range(int(found[2])))
    parts = list(map(file.with_name, names))
    for part in parts:
        if not part.is_file():
            raise ModelError(f"{part} is missing. Put every part of the model in one folder.")
    return parts or [file]


def _map_part(file: Path) -> Part:
    entries, places, size = read_header(data := map_file(file))
    return entries, places, data[size:]


def read_gguf(
    parts: list[Path], read_part: Callable[[Path], Part] = _map_part
) -> tuple[Json, dict[str, GgufTensor]]:
    """Returns the metadata and the tensors."""
    metadata, tensors = Json(), dict[str, GgufTensor]()
    for file in reversed(parts):
        try:
            entries, places, data = read_part(file)
        except ValueError as fault:
            raise damaged(file, f"its header {fault}") from None
        _check_part(file, entries, parts)
        if twice := tensors.keys() & {place.name for place in places}:
            raise damaged(file, f"another part holds {min(twice)} too")
        metadata |= entries
        tensors |= {place.name: _cut(file, data, place) for place in places}
        for first, second in itertools.pairwise(sorted(places, key=lambda each: each.begin)):
            if first.begin + tensors[first.name].data.size > second.begin:
                raise damaged(file, f"{first.name} and {second.name} overlap")
    if len(parts) > 1 and (due := metadata.get("split.tensors.count")) not in (None, len(tensors)):
        raise damaged(parts[0], f"split.tensors.count is {due}, and its parts hold {len(tensors)}")
    return metadata, tensors


def _check_part(file: Path, entries: Json, parts: list[Path]) -> None:
    """A file that was merged from parts counts 0 of them."""
    count, number = entries.get("split.count") or 1, entries.get("split.no", 0)
    if (count, number) != (len(parts), parts.index(file)):
        raise ModelError(
            f"{file} has split.no={number!r:.20} and split.count={count!r:.20}, unlike its name. "
            "Put all parts in one folder, named as in model-00001-of-00002.gguf."
        )


def _cut(file: Path, data: Bytes, place: Place) -> GgufTensor:
    name, code, shape, begin = astuple(place)
    if not (kind := _KINDS.get(code)):
        raise ModelError(
            f"{file} holds {name[:100]} in type {code}, which is none of llama.cpp's types of "
            "weights. A fork may have written it. Use a file that llama.cpp itself reads."
        )
    weights, size = QUANTS[kind].block, QUANTS[kind].block_bytes
    if not shape or not all(shape) or shape[-1] % weights:
        raise damaged(file, f"{name} has the shape {shape}, which {kind} cannot hold")
    rows, row_bytes = math.prod(shape[:-1]), shape[-1] // weights * size
    if (end := begin + rows * row_bytes) > len(data):
        raise damaged(file, f"{name} ends {end - len(data)} bytes past the end of the file")
    return GgufTensor(kind, shape, data[begin:end].reshape(rows, row_bytes))
