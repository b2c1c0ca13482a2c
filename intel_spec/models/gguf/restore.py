"""Undoes what llama.cpp's converter does to a checkpoint: its names, joins, orders and offsets."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import ModelError
from intel_spec.models.gguf.file import GgufTensor
from intel_spec.models.gguf.names import file_names
from intel_spec.models.gguf.rope import DIVISORS, LONGROPE
from intel_spec.models.layers.delta_net import DeltaNet
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.weights import Norm, Vector
from intel_spec.models.readers.safetensors import check_tensor_names, tensor_shapes
from intel_spec.models.readers.tensors import Floats

Order = NDArray[np.int64]

_INTERLEAVED = "llama", "granite", "smollm3", "mistral3", "muse-glimmer"  # in each query and key
# Tensors that may hold several, each of which has some rows of every matrix in them.
_JOINS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{n}_down_inject": (f"hc_{n}_down", f"hc_{n}_inject") for n in ("attn", "ffn")},
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@dataclass(frozen=True)
class Restored:
    """A tensor of the file, with the shape, rows and columns that its checkpoint had."""

    name: str  # in the file
    tensor: GgufTensor
    shape: tuple[int, ...]
    rows: Order | None = None
    columns: Order | None = None
    undo: Callable[[Floats], Floats] = lambda values: values

    def data(self, rows: slice = slice(None)) -> NDArray[np.uint8]:
        return self.tensor.data[rows if self.rows is None else self.rows[rows]]

    def floats(self) -> Floats:
        data = self.data()
        values = replace(self.tensor, data=data, shape=(len(data), -1)).floats()
        return self.undo(
            values if self.columns is None else values.take(self.columns, axis=1)
        ).reshape(self.shape)

    def in_order(self, order: Order) -> "Restored":
        """Reorders its first axis. A vector is one row."""
        if len(self.shape) == 1:
            return replace(self, columns=order if self.columns is None else self.columns[order])
        return replace(self, rows=order if self.rows is None else self.rows[order])


def restore(
    file: str,
    architecture: str,
    held: Mapping[str, GgufTensor],
    description: Description,
    first: int = 0,
) -> dict[str, Restored]:
    """Gives each tensor that the description names, having checked its shape.

    A drafting head lies after its target's blocks, as the block `first`.
    """
    shapes, depth = tensor_shapes(description), first + description.depth
    names = file_names(shapes, architecture, depth, first)
    found = _part_joins(held, {theirs: shapes[name] for name, theirs in names.items()})
    for layer in description.parts(DeltaNet):
        found |= _part_by_key_head(held, layer, names)
    missing = [theirs for theirs in names.values() if theirs not in found]
    misshapen = [
        t for name, t in names.items() if t in found and not _fits(found[t].shape, shapes[name])
    ]
    check_tensor_names(file, missing, misshapen)
    used = {found[theirs].name for theirs in names.values()}
    has_head = description.is_recurrent or any(".nextn." in name for name in held)
    unused = [name for name in held.keys() - used if not _is_spare(name, description, has_head)]
    if unused and not first:
        raise ModelError(
            f"{file} holds {min(unused)}, for which a {architecture} model has no place. "
            "Use its checkpoint."
        )
    tensors = {name: replace(found[theirs], shape=shapes[name]) for name, theirs in names.items()}
    for norm in description.parts(Norm):
        if norm.offset and norm.has_weights:  # which the file's weights include
            name = f"{norm.name}.weight"
            tensors[name] = replace(tensors[name], undo=partial(np.add, np.float32(-norm.offset)))
    for mixer in description.attentions.values() if architecture in _INTERLEAVED else ():
        for linear in mixer.query, mixer.key:
            order = (
                np.arange(linear.rows).reshape(-1, mixer.head_size // 2, 2).swapaxes(1, 2).ravel()
            )
            for name in tensors.keys() & {f"{linear.name}.weight", f"{linear.name}.bias"}:
                tensors[name] = tensors[name].in_order(order)
    for layer in description.parts(DeltaNet) if architecture != "qwen3next" else ():
        _restore_delta_net(tensors, layer)
    for rates in (each.name for each in description.parts(Vector) if each.is_logarithm):
        tensors[rates] = replace(tensors[rates], undo=lambda negated: np.log(-negated))
    return tensors


def _restore_delta_net(tensors: dict[str, Restored], layer: DeltaNet) -> None:
    """The file's value heads cycle through the key heads."""
    heads = np.arange(layer.heads).reshape(-1, layer.key_heads).T.ravel()
    values = (heads[:, None] * layer.value_size + np.arange(layer.value_size)).ravel()
    first = layer.joined.rows - len(values)
    joined = np.concatenate([np.arange(first), first + values])
    orders = {
        **dict.fromkeys([f"{layer.joined.name}.weight", layer.convolution.weights.name], joined),
        **dict.fromkeys([f"{layer.times.name}.weight", f"{layer.strengths.name}.weight"], heads),
        **dict.fromkeys([layer.time_biases.name, layer.rates.name], heads),
        f"{layer.gate.name}.weight": values,
    }
    tensors |= {name: tensors[name].in_order(order) for name, order in orders.items()}
    output = f"{layer.output.name}.weight"
    tensors[output] = replace(tensors[output], columns=values)


def _part_by_key_head(
    held: Mapping[str, GgufTensor], layer: DeltaNet, names: Mapping[str, str]
) -> dict[str, Restored]:
    """Qwen3-Next's file gives each key head its rows of strengths, and then those of times."""
    parts = [names[f"{each.name}.weight"] for each in (layer.strengths, layer.times)]
    name, shape = parts[0].replace("ssm_beta", "ssm_ba"), layer.times.shape
    if name not in held or held[name].shape != (2 * shape[0], shape[1]):
        return {}
    rows = np.arange(2 * layer.heads).reshape(layer.key_heads, 2, -1)
    return {
        part: Restored(name, held[name], shape, rows[:, half].ravel())
        for half, part in enumerate(parts)
    }


def _part_joins(
    held: Mapping[str, GgufTensor], wanted: Mapping[str, tuple[int, ...]]
) -> dict[str, Restored]:
    found = {name: Restored(name, tensor, tensor.shape) for name, tensor in held.items()}
    for name, tensor in held.items():
        kind = name.rpartition(".")[0].rpartition(".")[2]
        parts = [name.replace(kind, part) for part in _JOINS.get(kind, ())]
        if not parts or not wanted.keys() >= set(parts):
            continue
        shape = list(wanted[parts[0]])
        axis = max(len(shape) - 2, 0)  # of the rows, or a bias's only one
        *cuts, shape[axis] = itertools.accumulate(wanted[part][axis] for part in parts)
        if tensor.shape == tuple(shape):
            places = np.arange(math.prod(shape[: axis + 1])).reshape(-1, shape[axis])
            for part, own in zip(parts, np.hsplit(places, cuts), strict=True):
                found[part] = Restored(name, tensor, wanted[part]).in_order(own.ravel())
    return found


def _is_spare(name: str, description: Description, has_head: bool) -> bool:
    """A drafting head follows the last block, and a layer that shares keys may keep its own."""
    if not (found := re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name)):
        return name in (DIVISORS, *LONGROPE.values())
    mixer = description.attentions.get(int(found[1]))
    if mixer and mixer.source is not None:
        return found[2].startswith(("attn_k", "attn_v"))
    return int(found[1]) >= description.depth and has_head


def _fits(held: tuple[int, ...], due: tuple[int, ...]) -> bool:
    """A vector may lie in rows, as that of a norm with groups does."""
    if len(due) == 1:
        return math.prod(held) == due[0]
    return [size for size in held if size != 1] == [size for size in due if size != 1]
