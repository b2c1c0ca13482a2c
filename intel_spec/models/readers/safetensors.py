"""Reads the weights of a checkpoint in safetensors, which may be in shards."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path

from intel_spec.errors import ModelError
from intel_spec.models.families import scheme_of
from intel_spec.models.families.vision import Vision
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.layers.latent_attention import LatentAttention
from intel_spec.models.layers.weights import Norm, Vector
from intel_spec.models.readers.index import TensorIndex
from intel_spec.models.readers.layouts import decode_modules
from intel_spec.models.readers.names import usual_name
from intel_spec.models.readers.ngrams import check_hash, find_shards, with_shards_scaled
from intel_spec.models.readers.stacks import SCALES, find_latent_stacks, find_stacks
from intel_spec.models.readers.tensors import (
    FLOAT_KINDS,
    Tensor,
    cut_tensor,
    damaged,
    map_file,
)
from intel_spec.models.storage.bundle import ModelFolder, read_json

_KINDS = {"F32": "f32", "F16": "f16", "BF16": "bf16", "U8": "u8", "I64": "i64", "I32": "i32"}
_KINDS |= {"I8": "i8", "F8_E4M3": "f8e4m3", "F8_E8M0": "f8e8m0"}
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NAMED_TENSORS = 3


class TensorError(ModelError):
    """A checkpoint's tensors are not those that its config calls for."""


def has_safetensors(folder: Path) -> bool:
    return (folder / _SINGLE).is_file() or (folder / _INDEX).is_file()


def tensor_names(folder: Path) -> set[str]:
    """Needs no shard, if there is an index."""
    if (folder / _SINGLE).is_file():
        return set(read_all(folder))
    return set(map(usual_name, read_json(folder / _INDEX).get("weight_map") or ()))


def read_all(folder: Path) -> dict[str, Tensor]:
    """Maps every tensor of a checkpoint, by its usual name."""
    found = (read_tensors(file) for file in _files(folder))
    return {usual_name(name): tensor for each in found for name, tensor in each.items()}


def read_checkpoint(folder: Path, name: str) -> dict[str, Tensor]:
    """Gives each quantized matrix as one tensor, under the name that it had as floats."""
    if not has_safetensors(folder):
        raise ModelError(f"{name} has no {_SINGLE}. Save it in that format.")
    held, scheme = read_all(folder), scheme_of(ModelFolder(folder).config)
    if not scheme and any(each.endswith(".weight_scale_2") for each in held):
        raise ModelError(
            f"{name} is quantized by NVIDIA's ModelOpt, whose files we do not read. "
            "Name its original checkpoint, or a GGUF file of it."
        )
    return decode_modules(with_shards_scaled(held), scheme, name) if scheme else held


def choose_tensors(held: Mapping[str, Tensor], name: str, description: Description) -> TensorIndex:
    """Returns the tensors that the description names, having checked their shapes."""
    found = {n: t for n, t in held.items() if t.kind in FLOAT_KINDS}
    for experts in description.parts(Experts):
        found |= find_stacks(held, experts)
    for layer in description.parts(LatentAttention):
        found |= find_latent_stacks(found, layer)
    for table in description.ngram_tables:
        check_hash(held, name, table)
        found |= find_shards(found, table.rows)
    shapes, head = tensor_shapes(description), f"{description.output.name}.weight"
    if description.output.tied_to and head in found:  # some savers keep the other name of the two
        found.setdefault(f"{description.output.tied_to}.weight", found[head])
    check_shapes(name, found, shapes)
    names = (n for each in shapes for n in (each, each + SCALES))
    return TensorIndex((n, found[n]) for n in names if n in found)


def choose_encoder(held: Mapping[str, Tensor], name: str, vision: Vision) -> dict[str, Tensor]:
    """Some checkpoints keep the config of a vision encoder whose weights they have dropped."""
    if not held.keys() & (shapes := vision.shapes()).keys():
        return {}
    check_shapes(name, {n: t for n, t in held.items() if t.kind in FLOAT_KINDS}, shapes)
    # A graph needs memory that lasts, so a quantized matrix is decoded here.
    return {n: Tensor(held[n].kind, held[n].shape, held[n].data) for n in shapes}


def check_shapes(
    name: str, found: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    misshapen = [each for each in shapes if each in found and found[each].shape != shapes[each]]
    check_tensor_names(name, [each for each in shapes if each not in found], misshapen)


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
    """Maps the file's floats and integers, and passes over tensors of other types."""
    data = map_file(file)
    length = int.from_bytes(data[:8].tobytes(), "little")
    if length > min(_MOST_HEADER_BYTES, len(data) - 8):
        raise damaged(file, f"its header claims {length} bytes, and the file has {len(data)}")
    try:
        header = dict(json.loads(data[8 : 8 + length].tobytes()))
    except (ValueError, TypeError, RecursionError):
        raise damaged(file, "its header is not a JSON object") from None
    header.pop("__metadata__", None)
    tensors, places = {}, []
    for name, entry in header.items():
        try:
            kind, shape, (begin, end) = entry["dtype"], list(entry["shape"]), entry["data_offsets"]
            kind = _KINDS.get(kind)
            if int(begin) < int(end):
                places.append((int(begin), int(end), name))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise damaged(file, f"{name} has no valid type, shape or place") from None
        if kind:
            tensors[name] = cut_tensor(file, data[8 + length :], name, kind, shape, begin, end)
    for (_, end, first), (begin, _, second) in itertools.pairwise(sorted(places)):
        if begin < end:
            raise damaged(file, f"{first} and {second} overlap")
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
    shapes = {each.name: each.shape for each in description.parts(Vector) if each.fill is None}
    for linear in *description.embeddings, *description.matrices:
        shapes[f"{linear.tied_to or linear.name}.weight"] = linear.shape
        if linear.has_bias:
            shapes[f"{linear.name}.bias"] = linear.shape[:-1]
    for norm in description.parts(Norm):
        if norm.has_weights:
            shapes[f"{norm.name}.weight"] = (norm.width,)
        if norm.is_centred:
            shapes[f"{norm.name}.bias"] = (norm.size,)
    return shapes
