"""Finds the stacks of experts and of latent attention, in whichever way a checkpoint holds them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import Matrix
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.weight_types import WeightType
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.layers.latent_attention import LatentAttention
from intel_spec.models.layers.weights import Linear
from intel_spec.models.readers import mxfp4
from intel_spec.models.readers.scaled import with_offsets
from intel_spec.models.readers.tensors import FLOAT_KINDS, AnyMatrix, Quantized, Tensor

SCALES = ".scales"  # follows the name of MXFP4 weights


def alternate(first: Tensor, second: Tensor) -> Tensor:
    """Takes a row of each stack in turns."""

    def experts() -> Iterator[NDArray[Any]]:
        return (np.stack(pair, axis=1) for pair in zip(first.rows(), second.rows(), strict=True))

    return Tensor(first.kind, (first.shape[0], 2 * first.shape[1], *first.shape[2:]), experts)


def find_stacks(found: Mapping[str, Tensor], experts: Experts) -> dict[str, Tensor]:
    """Leaves out what is missing or misshapen. gpt-oss alternates gates and ups, transposed."""
    layer, stacks = experts.each, {}
    is_gpt_oss, inner = bool(experts.alternating), layer.up.rows
    halves = (
        (slice(0, None, 2), slice(1, None, 2)) if is_gpt_oss else (slice(inner), slice(inner, None))
    )
    joined = layer.up.name.replace("up_proj", "gate_up_proj")
    firsts = (
        [(layer.gate, joined, halves[0]), (layer.up, joined, halves[1])]
        if layer.gate
        else [(layer.up, layer.up.name, slice(None))]
    )
    for linear, name, rows in *firsts, (layer.down, layer.down.name, slice(None)):
        whole = *linear.stack, linear.rows * (2 if name == joined else 1)
        groups = linear.inputs // mxfp4.GROUP
        as_floats = (whole[0], linear.inputs, whole[1]) if is_gpt_oss else (*whole, linear.inputs)
        for theirs, shape, ours, kind in (
            (name, as_floats, ".weight", None),
            (f"{name}_bias", whole, ".bias", None),
            (f"{name}_blocks", (*whole, groups, mxfp4.GROUP // 2), ".weight", "f4e2m1"),
            (f"{name}_scales", (*whole, groups), f".weight{SCALES}", "f8e8m0"),
        ):
            tensor = found.get(theirs)
            if (
                tensor
                and tensor.shape == shape
                and tensor.kind in (["u8"] if kind else FLOAT_KINDS)
            ):
                words = (
                    tensor.words.swapaxes(1, 2) if is_gpt_oss and theirs == name else tensor.words
                )
                own = words[:, rows]
                own_shape = linear.shape if ours == ".weight" else own.shape
                stacks[linear.name + ours] = Tensor(
                    kind or tensor.kind, own_shape, partial(iter, own)
                )
        module, _, role = linear.name.rpartition(".")
        if apart := held_apart(found, linear, f"{module}.{{}}.{role}.weight"):
            stacks[f"{linear.name}.weight"] = apart
    return {
        name: stack
        for name, stack in stacks.items()
        if stack.kind != "f4e2m1" or name + SCALES in stacks
    }


def find_latent_stacks(found: Mapping[str, Tensor], layer: LatentAttention) -> dict[str, Tensor]:
    """One matrix makes each head's keys and then its values. Queries need the first transposed."""
    into, out = layer.into_latent, layer.out_of_latent
    whole = found.get(f"{into.name.rpartition('.')[0]}.kv_b_proj.weight")
    if not whole or whole.shape != (layer.heads * (into.inputs + out.rows), into.rows):
        return {}

    def by_head() -> NDArray[Any]:
        return whole.words.reshape(layer.heads, -1, into.rows)

    return {
        f"{into.name}.weight": Tensor(
            whole.kind, into.shape, lambda: iter(by_head()[:, : into.inputs].swapaxes(1, 2))
        ),
        f"{out.name}.weight": Tensor(
            whole.kind, out.shape, lambda: iter(by_head()[:, into.inputs :])
        ),
    }


def held_apart(found: Mapping[str, Tensor], linear: Linear, pattern: str) -> Tensor | None:
    """Stacks the matrices whose names are the pattern with each one's number."""
    names = list(map(pattern.format, range(*linear.stack)))
    if not all(name in found for name in names):
        return None
    kind = found[names[0]].kind
    if kind not in FLOAT_KINDS or any(
        (found[n].kind, found[n].shape) != (kind, linear.shape[1:]) for n in names
    ):
        return None
    experts = [found[name] for name in names]
    quantized = partial(_stacked, experts, linear) if any(e.quantized for e in experts) else None
    return Tensor(kind, linear.shape, lambda: (each.words for each in experts), quantized)


def _stacked(experts: Sequence[Tensor], linear: Linear) -> Quantized:
    parts = [each.quantized() for each in experts if each.quantized]
    # One scale that is no float16 gives its expert offsets, and so all the others.
    form = max((each.format for each in parts), key=lambda each: each.type.has_offsets)
    narrow = form._replace(type=WeightType[form.type.name.removeprefix("OFFSET_")])
    if len(parts) < len(experts) or any(each.format not in (form, narrow) for each in parts):
        raise NotCoveredError(f"the experts of {linear.name} are not all quantized alike")
    if any(each.order is not None for each in parts):
        raise NotCoveredError(f"each expert of {linear.name} orders its inputs in its own way")

    def read_rows(rows: slice) -> AnyMatrix:
        expert, first = divmod(rows.start, linear.rows)
        end = first + rows.stop - rows.start
        assert end <= linear.rows, "A stack is read an expert at a time."
        matrix: AnyMatrix = parts[expert].read_rows(slice(first, end))
        if isinstance(matrix, Matrix) and matrix.format != form:
            return with_offsets(matrix, form)
        return matrix

    return Quantized(form, linear.name, read_rows)
