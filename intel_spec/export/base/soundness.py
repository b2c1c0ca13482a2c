"""Reads every weight of a model, and refuses what only damage explains."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import ModelError, summarize
from intel_spec.models.readers.ir import CONSTANT_PREFIX
from intel_spec.models.readers.safetensors import read_tensors
from intel_spec.models.readers.tensors import BITS, FLOAT_KINDS, Tensor, damaged, map_file
from intel_spec.models.storage.bundle import ALL_GRAPHS, ModelFolder

# The bits of infinity. Those of every NaN are larger.
_INFINITY = {"f32": 0x7F800000, "f16": 0x7C00, "bf16": 0x7F80, "f8e8m0": 0xFF}
_SMALLEST_MATRIX = 4096  # below which zeros prove nothing
_SHORTEST_TEAR = 32
_MAY_HAVE_ZEROS = re.compile(r"bias|lora_B|zero|scale|mask")
# People switch a layer off, or add a new one, by zeroing the matrix through which it writes.
_WRITES = re.compile(r"\b(o_proj|out_proj|down_proj|c_proj|dense|dense_4h_to_h|fc2|wo|w2)\b")


def check_weights(model: str, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        for kind, words in _matrices(tensor):
            if fault := _fault(name, kind, words):
                raise ModelError(
                    f"{model} is damaged: {name} {fault}. Download or save the model again."
                )


def check_stored(folder: ModelFolder, model: str) -> None:
    """For weights that are copied as they are: an export's, or a quantized checkpoint's."""
    for file in sorted(folder.path.glob("*.safetensors")) if not folder.is_ir else ():
        check_weights(model, _without_limits(read_tensors(file)))
    for graph in ALL_GRAPHS if folder.is_ir else ():
        if (folder.path / graph).with_suffix(".bin").is_file():
            check_weights(model, _without_limits(dict(_constants(folder, graph))))


def _without_limits(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A bound of a clamp and a mask of attention may be infinite."""
    return {name: each for name, each in tensors.items() if each.size > 1 and len(each.shape) < 4}


def _constants(folder: ModelFolder, graph: str) -> Iterator[tuple[str, Tensor]]:
    file = folder.path / graph
    data = map_file(file.with_suffix(".bin"))
    try:
        for layer in ElementTree.parse(file).iterfind("layers/layer[@type='Const']"):
            [entry] = (each.attrib for each in layer.iter("data"))
            shape = [int(n) for n in entry["shape"].split(",") if n]
            if (kind := entry["element_type"]) not in BITS or not shape:
                continue
            own = data[int(entry["offset"]) :][: int(entry["size"])]
            if kind in FLOAT_KINDS:
                tensor = Tensor(kind, tuple(shape), own)
            else:  # in groups, or two to a byte
                rows = shape[0] if len(own) % max(1, shape[0]) == 0 else 1
                tensor = Tensor("u8", (rows, len(own) // max(1, rows)), own)
            if len(own) != tensor.size * BITS[tensor.kind] // 8 or len(own) < int(entry["size"]):
                raise ValueError(f"{layer.get('name')} does not fit its weights")
            yield layer.attrib["name"].removeprefix(CONSTANT_PREFIX), tensor
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        raise damaged(file, summarize(error)) from error


def _matrices(tensor: Tensor) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields the bits of the weights as unsigned integers, and copies only what it must decode."""
    if tensor.quantized:
        yield "f32", (tensor.floats() + np.float32(0)).view(np.uint32)  # which makes -0 into 0
    elif tensor.kind in BITS:
        yield from ((tensor.kind, each.view(f"u{each.itemsize}")) for each in tensor.pieces())
    elif tensor.kind == "i32":  # into which smaller integers are packed
        yield "i32", tensor.data.view(np.uint32).reshape(tensor.shape)


def _fault(name: str, kind: str, words: NDArray[Any]) -> str | None:
    if not words.size:
        return None
    rows = words.reshape(len(words) if words.ndim > 1 else 1, -1)
    peaks = rows.max(axis=1)
    if infinity := _INFINITY.get(kind):
        # Unsigned, the largest bits are those of a negative number, and signed, of a positive one.
        sign = 1 << (8 * rows.itemsize - 1) if kind in FLOAT_KINDS else 0
        positive = rows.view(f"i{rows.itemsize}").max() if sign else 0
        if max(int(peaks.max()) - sign, int(positive)) >= infinity:
            return "holds a NaN or an infinity"
    if len(rows) < 2 or rows.size < _SMALLEST_MATRIX or _MAY_HAVE_ZEROS.search(name):
        return None
    if not peaks.any() and _WRITES.search(name):
        return None
    edges = np.flatnonzero(np.diff(peaks == 0, prepend=False, append=False))
    for first, end in edges.reshape(-1, 2).tolist():
        before, after = rows[:first][::-1][:2, ::-1], rows[end:][:2]
        if end - first >= math.ceil((len(rows) - 1) / 2) or _is_torn(before) or _is_torn(after):
            return (
                f"has only zeros in {end - first} of its {len(rows)} rows, from row {first} on, "
                "as after a download that was cut short"
            )
    return None


def _is_torn(rows: NDArray[Any]) -> bool:
    """Padding and pruning keep to rows or to a pattern. A lost stretch of a file ends anywhere.

    `rows` are the two next to some rows of zeros, turned so that those come just before.
    """
    if len(rows) < 2:
        return False
    length = int(np.argmax(rows[0] != 0))
    return length >= _SHORTEST_TEAR and int(np.count_nonzero(rows[1, :length])) > 0.75 * length
