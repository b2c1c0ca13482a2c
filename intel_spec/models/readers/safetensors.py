"""Reads the float weights of a checkpoint in safetensors, which may be in shards."""

import json
from pathlib import Path

from intel_spec.errors import ModelError
from intel_spec.models.bundle import read_json
from intel_spec.models.description import Description
from intel_spec.models.readers.tensors import Tensor, cut_tensor, damaged, map_file

_KINDS = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NAMED_TENSORS = 3


class TensorError(ModelError):
    """A checkpoint's tensors are not those that its config calls for."""


def has_safetensors(folder: Path) -> bool:
    return (folder / _SINGLE).is_file() or (folder / _INDEX).is_file()


def read_checkpoint(folder: Path, name: str, description: Description) -> dict[str, Tensor]:
    """Returns the tensors that the description names, having checked their shapes."""
    found: dict[str, Tensor] = {}
    for file in _files(folder):
        found |= read_tensors(file)
    if not any(each.startswith("model.") for each in found):  # it was saved without its head
        found = {f"model.{each}": tensor for each, tensor in found.items()} | found
    shapes, head = tensor_shapes(description), f"{description.head.name}.weight"
    if description.head.tied_to and head in found:  # some savers keep the other name of the two
        found.setdefault(f"{description.head.tied_to}.weight", found[head])
    misshapen = [each for each in shapes if each in found and found[each].shape != shapes[each]]
    check_tensor_names(name, [each for each in shapes if each not in found], misshapen)
    return {each: found[each] for each in shapes}


def check_tensor_names(name: str, missing: list[str], misshapen: list[str]) -> None:
    for fault, tensors in ("lacks", missing), ("has the wrong shape for", misshapen):
        if tensors:
            more = len(tensors) - _NAMED_TENSORS
            raise TensorError(
                f"{name} {fault} {', '.join(sorted(tensors)[:_NAMED_TENSORS])}"
                f"{f' and {more} more tensors' if more > 0 else ''}. Download or save the whole "
                "model again, and check that config.json is its own."
            )


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Maps the file's float tensors, and passes over any others."""
    data = map_file(file)
    length = int.from_bytes(data[:8].tobytes(), "little")
    if length > min(_MOST_HEADER_BYTES, len(data) - 8):
        raise damaged(file, f"its header claims {length} bytes, and the file has {len(data)}")
    try:
        header = dict(json.loads(data[8 : 8 + length].tobytes()))
    except (ValueError, TypeError, RecursionError):
        raise damaged(file, "its header is not a JSON object") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        try:
            kind, shape, (begin, end) = entry["dtype"], list(entry["shape"]), entry["data_offsets"]
            kind = _KINDS.get(kind)
        except (KeyError, TypeError, ValueError):
            raise damaged(file, f"{name} has no valid type, shape or place") from None
        if kind:
            tensors[name] = cut_tensor(file, data[8 + length :], name, kind, shape, begin, end)
    return tensors


def _files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    places = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(each, str) and Path(each).name == each for each in places.values()
    ):
        raise damaged(folder / _INDEX, "it does not name a file beside it for each tensor")
    return [folder / name for name in sorted(set(places.values()))]


def tensor_shapes(description: Description) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for linear in description.embedding, *description.linears(), description.head:
        shapes[f"{linear.tied_to or linear.name}.weight"] = linear.rows, linear.inputs
        if linear.has_bias:
            shapes[f"{linear.name}.bias"] = (linear.rows,)
    for norm in description.norms():
        for part in ("weight", "bias") if norm.is_centred else ("weight",):
            shapes[f"{norm.name}.{part}"] = (norm.size,)
    return shapes
