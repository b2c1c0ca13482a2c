"""Replaces a graph's float weights with integers, in the nodes that NNCF would write.

The plugins fuse only those. The integers wait in a file, so that they need not fit in memory.
"""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import openvino as ov
import openvino.opset13 as opset
from numpy.typing import NDArray

from intel_spec.environment import cache_root
from intel_spec.errors import ModelError
from intel_spec.export.base.quantization import PER_CHANNEL, Quantization
from intel_spec.export.rounding.inputs import Inputs
from intel_spec.export.rounding.matrix import Precision, Rounded, round_rows
from intel_spec.export.rounding.mix import SPARED, Candidate, choose_precisions
from intel_spec.kernels.arithmetic import Bytes, paired_nibbles
from intel_spec.models.readers.ir import CONSTANT_PREFIX, KEPT_SUFFIX
from intel_spec.models.readers.tensors import FLOAT_KINDS, floats_of, map_open_file

_PIECE_WEIGHTS = {8: 1 << 20, 4: 1 << 22}  # by bits; a search needs many rows to be quick
_MOST_THREADS = 4  # beyond which they wait for Python's lock
_ALIGNMENT = 64


@dataclass(frozen=True)
class Guide:
    """What a description tells of a graph's matrices, by their names."""

    output: str | None = None  # without one, the graph's last product gives the logits
    harms: Mapping[str, float] = field(default_factory=dict)
    inputs: Mapping[str, Inputs] = field(default_factory=dict)


@dataclass
class _Weight:
    constant: ov.Node
    is_transposed: bool  # whether its inputs are its rows
    is_edge: bool  # as embeddings and the output matrix are

    @property
    def name(self) -> str:
        name = str(self.constant.get_friendly_name())
        return name.removeprefix(CONSTANT_PREFIX).removesuffix(".weight")

    @property
    def words(self) -> NDArray[Any]:
        """Has the inputs last."""
        data = self.constant.data
        words = data.view(f"u{data.itemsize}")
        return np.asarray(words.swapaxes(-1, -2) if self.is_transposed else words)


@contextlib.contextmanager
def rounded(model: ov.Model, quantization: Quantization, guide: Guide) -> Iterator[None]:
    """Changes the model. Save it inside this block, since its new weights end with it."""
    weights = _find_weights(model, guide.output)
    plan = list(zip(weights, _precisions(weights, quantization, guide), strict=True))
    cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_root()) as spill:
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
            places = [_write(spill, pool, *each, guide.inputs.get(each[0].name)) for each in plan]
        spill.flush()
        data = map_open_file(spill)
        for (weight, precision), own in zip(plan, places, strict=True):
            _replace(weight.constant, _widening(weight, precision, [data[each] for each in own]))
        _mark(model, quantization)
        yield


def _find_weights(model: ov.Model, output: str | None) -> list[_Weight]:
    """Finds the float constants that a product multiplies by, or whose rows are looked up."""
    found: dict[str, _Weight] = {}
    last = None
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        port = {"MatMul": 1, "GroupedMatMul": 1, "Gather": 0}.get(kind)
        if port is None or node.get_friendly_name().endswith(KEPT_SUFFIX):
            continue
        if not (constant := _float_matrix(node.input_value(port).get_node())):
            continue
        is_transposed = kind == "MatMul" and not node.get_attributes()["transpose_b"]
        weight = found.setdefault(constant.get_name(), _Weight(constant, is_transposed, False))
        weight.is_edge |= kind == "Gather" or weight.name == output
        last = last if kind == "Gather" else weight
    if last and not output:
        last.is_edge = True
    return list(found.values())


def _float_matrix(node: ov.Node) -> ov.Node | None:
    while node.get_type_name() in ("Convert", "Reshape"):
        node = node.input_value(0).get_node()
    if node.get_type_name() != "Constant" or len(node.shape) < 2:
        return None
    return node if node.get_element_type().get_type_name() in FLOAT_KINDS else None


def _precisions(weights: list[_Weight], asked: Quantization, guide: Guide) -> list[Precision]:
    if asked.weight_format == "int8":
        return [Precision(8, asked.sym)] * len(weights)
    precisions = [SPARED] * len(weights)
    numbers = [n for n, each in enumerate(weights) if asked.all_layers or not each.is_edge]
    candidates = [Candidate(weights[n].name, weights[n].words.shape) for n in numbers]
    for each in candidates:
        if each.shape[-1] % (asked.group_size or PER_CHANNEL):
            raise ModelError(
                f"A group size of {asked.group_size} does not divide the {each.shape[-1]} inputs "
                f"of {each.name}. Use one that does, or -1."
            )
    for n, chosen in zip(numbers, choose_precisions(candidates, asked, guide.harms), strict=True):
        precisions[n] = chosen
    return precisions


def _write(
    spill: IO[bytes], pool: Executor, weight: _Weight, precision: Precision, inputs: Inputs | None
) -> list[slice]:
    """Gives the places of the integers, the scales and the zero points."""
    words, kind = weight.words, weight.constant.get_element_type().get_type_name()
    rows = words.reshape(-1, words.shape[-1])
    feedback = inputs.feedback() if inputs and precision.bits == 4 else None
    step = 2 * math.ceil(_PIECE_WEIGHTS[precision.bits] / rows.shape[1] / 2)  # for whole bytes
    pieces: Iterable[Rounded] = pool.map(
        lambda piece: round_rows(floats_of(kind, piece), precision, feedback),
        np.split(rows, range(step, len(rows), step)),
    )
    if weight.is_transposed:
        parts = zip(*pieces, strict=True)
        joined = (np.concatenate(each).reshape(*words.shape[:-1], -1) for each in parts)
        pieces = [Rounded(*(each.swapaxes(-1, -2) for each in joined))]
    scales, zero_points = [], []

    def integers() -> Iterator[Bytes]:
        for piece in pieces:
            scales.append(np.ravel(piece.scales))
            zero_points.append(np.ravel(piece.zero_points))
            yield _packed(piece.integers, precision)

    return [
        _append(spill, integers()),
        _append(spill, scales),
        _append(spill, [_packed(np.concatenate(zero_points), precision)]),
    ]


def _append(spill: IO[bytes], arrays: Iterable[NDArray[Any]]) -> slice:
    spill.write(bytes(-spill.tell() % _ALIGNMENT))
    start = spill.tell()
    spill.writelines(each.data for each in arrays)
    return slice(start, spill.tell())


def _packed(integers: NDArray[np.uint8], precision: Precision) -> Bytes:
    """Symmetric integers are stored with a sign, and the low nibble comes first."""
    flat = np.ravel(integers ^ np.uint8(precision.middle) if precision.is_symmetric else integers)
    if precision.bits == 8:
        return flat
    return paired_nibbles(np.append(flat, np.uint8(0)) if flat.size % 2 else flat)


def _widening(weight: _Weight, precision: Precision, parts: list[Bytes]) -> ov.Node:
    """Builds (integers - zero points) * scales, in float16."""
    name, whole = weight.constant.get_friendly_name(), list(weight.constant.shape)
    axis = len(whole) - (2 if weight.is_transposed else 1)
    groups = [whole[axis] // precision.group] if precision.group else []
    integer = getattr(ov.Type, f"{'i' if precision.is_symmetric else 'u'}{precision.bits}")

    def constant(data: Bytes, kind: ov.Type, size: int, suffix: str) -> ov.Node:
        shape = ov.Shape([*whole[:axis], *groups, size, *whole[axis + 1 :]])
        node = ov.op.Constant(ov.Tensor(data, shape, kind), shared_memory=True)
        node.set_friendly_name(name + suffix)
        return node if kind == ov.Type.f16 else opset.convert(node, ov.Type.f16)

    values = constant(parts[0], integer, precision.group or whole[axis], "")
    if not precision.is_symmetric:
        zero_points = constant(parts[2], integer, 1, "/zero_point")
        values = opset.subtract(values, zero_points, name=f"{name}/zero_point/subtract")
    scales = constant(parts[1], ov.Type.f16, 1, "/scale")
    values = opset.multiply(values, scales, name=f"{name}/fq_weights_1")
    return opset.reshape(values, whole, False) if groups else values


def _replace(constant: ov.Node, widened: ov.Node) -> None:
    """A reader that is a cast takes the float16 values as they are."""
    kind = constant.get_element_type()
    cast = widened if kind == ov.Type.f16 else opset.convert(widened, kind)
    for reader in constant.output(0).get_target_inputs():
        is_cast = reader.get_node().get_type_name() == "Convert"
        reader.replace_source_output((widened if is_cast else cast).output(0))


def _mark(model: ov.Model, quantization: Quantization) -> None:
    """The NPU's plugin tunes itself by these entries, and optimum-intel will not round again."""
    mode = f"{quantization.weight_format}_{'sym' if quantization.sym else 'asym'}"
    for name, value in ("mode", mode), ("group_size", quantization.group_size or PER_CHANNEL):
        model.set_rt_info(str(value), ["nncf", "weight_compression", name])
