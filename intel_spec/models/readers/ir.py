"""Reads the integer weights of an OpenVINO IR that we or optimum-intel wrote, without OpenVINO.

A graph that is not plainly its description is left to OpenVINO, with the reason.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import Matrix, WeightFormat, integer_values
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.attention import Attention, Rope
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.layers.indexed_attention import Indexer
from intel_spec.models.layers.states import Recurrent
from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers import mxfp4
from intel_spec.models.readers.index import EMBEDDING_SCALE, ROPE, TensorIndex
from intel_spec.models.readers.ir_graph import Node, read_nodes, unlike
from intel_spec.models.readers.names import usual_name
from intel_spec.models.readers.tensors import BITS, AnyMatrix, Floats, Quantized, Tensor

T = TypeVar("T")

MODULE_PREFIX = "__module."  # optimum-intel names a node for the module that it came from
CONSTANT_PREFIX = "self."
KEPT_SUFFIX = "_kept"  # of one of our nodes whose weights are not to be rounded
SCORES = "Scores"  # names one of our products that has no weights

_ADDED_BY_NNCF = re.compile("awq_mul|smooth_quant|lora")
# LFM2's RoPE is pos_emb in transformers 4.
_WEIGHTLESS = re.compile(rf"rotary_emb|\.pos_emb/|{SCORES}$")
_ROUNDING = 1e-2  # a constant may have been through bf16 or f16
# Tracing loses the names of vectors. Each is found by the node that reads it, in its module.
_READERS = {
    "A_log": "Multiply",
    "dt_bias": "Add",
    "bias": "Add",
    "layer_scalar": "Multiply",
    "sinks": "ScaledDotProductAttention",
}
# NNCF may have rounded these. Each has its reader, and the port.
_ROUNDED_READERS = {"weight": ("GroupConvolution", 1), "per_expert_scale": ("Gather", 0)}


class IrWeights:
    """The reader of a graph, which finds each tensor by the node that uses it."""

    def __init__(self, graph: Path, embeddings: Mapping[str, Path] | None = None) -> None:
        """`embeddings` has the modules that are graphs of their own."""
        self._nodes, self._is_direct = read_nodes(graph)
        self._modules: dict[tuple[str, str], list[Node]] = defaultdict(list)
        for node in self._nodes:
            module = usual_name(node.name.removeprefix(MODULE_PREFIX).partition("/")[0])
            self._modules[module, node.kind].append(node)
        self._halves: dict[Linear | None, tuple[Linear, int]] = {}  # of stacks whose rows alternate
        for module, file in (embeddings or {}).items():
            self._nodes += (own := read_nodes(file)[0])
            self._modules[module, "Gather"] += (node for node in own if node.kind == "Gather")

    def index(self, description: Description) -> TensorIndex:
        for experts in description.parts(Experts):
            if joined := experts.alternating:
                self._halves |= {experts.each.gate: (joined, 0), experts.each.up: (joined, 1)}
        self._check_nodes(description)
        # A head only guesses, and NNCF may have rounded its RoPE.
        floats = {} if isinstance(description, DraftHead) else self._config_numbers(description)
        index = TensorIndex()
        for linear in description.matrices:
            if linear.keeps_floats and not linear.stack:
                floats[f"{linear.name}.weight"] = self._float_matrix(linear)
            else:
                index[f"{linear.name}.weight"] = _tensor(linear, self._matrix(linear))
            if linear.has_bias:
                floats[f"{linear.name}.bias"] = self._bias(linear)
        for table in description.embeddings:
            gather = _only(self._modules[table.name, "Gather"], table.name)
            index[f"{table.name}.weight"] = _tensor(table, self._integers(gather.input(0), table))
        for norm in description.parts(Norm):
            if norm.has_weights:
                floats[f"{norm.name}.weight"] = self._norm_weights(norm)
            if norm.is_centred:
                sums = self._modules[norm.name, "Add"]
                floats[f"{norm.name}.bias"] = _operand(sums, (norm.size,), norm.name)
        floats |= {vector.name: self._vector(vector) for vector in description.parts(Vector)}
        index.update((name, Tensor.of(values)) for name, values in floats.items())
        index.is_folded = True
        return index

    def holds(self, module: str) -> bool:
        return any(self._modules[module, kind] for kind in ("Gather", "MatMul"))

    def _config_numbers(self, description: Description) -> dict[str, Floats]:
        ropes = {rope: self._held(rope.frequencies, "RoPE") for rope in description.parts(Rope)}
        mixers = description.attentions.items()
        numbers = {ROPE.format(number): ropes[each.rope] for number, each in mixers if each.rope}
        if description.embedding_scale != 1:
            numbers[EMBEDDING_SCALE] = self._held([description.embedding_scale], "embedding scale")
        return numbers

    def _matrix(self, linear: Linear) -> Quantized:
        joined, half = self._halves.get(linear, (linear, None))
        stored = self._integers(self._product(linear).input(1), joined)
        if half is None:
            return stored

        def read_half(rows: slice) -> AnyMatrix:
            first, end, _ = rows.indices(math.prod(linear.shape[:-1]))
            return stored.read_rows(slice(2 * first, 2 * end)).every_other(half)

        return Quantized(stored.format, (stored.place, half), read_half)

    def _float_matrix(self, linear: Linear) -> Floats:
        values = self._product(linear).input(1).floats(linear.name)
        return _shaped(values.reshape(*values.shape[:1], -1), linear.shape, linear.name)

    def _bias(self, linear: Linear) -> Floats:
        sums = [reader for reader in self._product(linear).readers if reader.kind == "Add"]
        joined, half = self._halves.get(linear, (linear, None))
        values = _operand(sums, joined.shape[:-1], linear.name)
        return values if half is None else values[:, half::2]

    def _vector(self, vector: Vector) -> Floats:
        name = vector.name
        module, _, last = re.sub(r"(?<=\.conv|_attn)\.conv(1d)?(?=\.)", "", name).rpartition(".")
        if self._is_direct:
            constants = self._modules[usual_name(CONSTANT_PREFIX + name), "Const"]
            return _shaped(_only(constants, name).floats(name), vector.shape, name)
        if found := _ROUNDED_READERS.get(last):
            reader = _only(self._modules[module, found[0]], name)
            return _shaped(reader.input(found[1]).floats(name), vector.shape, name)
        readers = self._modules[module, _READERS.get(last, "")]
        if last == "layer_scalar" and not readers:  # tracing drops a factor of 1
            return np.ones(1, np.float32)
        values = _operand(readers, vector.shape, name)
        return np.abs(values) if vector.is_logarithm else values  # its minus may be folded in

    def _norm_weights(self, norm: Norm) -> Floats:
        if norm.name.endswith(".router.norm") and not self._is_direct:  # tracing folds its scale in
            products = self._modules[norm.name.removesuffix(".norm"), "Multiply"]
            return _operand(products, (norm.size,), norm.name) * np.float32(norm.size**0.5)
        return _operand(self._modules[norm.name, "Multiply"], (norm.width,), norm.name)

    def _product(self, linear: Linear) -> Node:
        linear = self._halves.get(linear, (linear,))[0]
        products = self._modules[linear.name, "MatMul"]
        if linear.stack and not products:
            experts, _, role = linear.name.rpartition(".")
            modules = experts, experts.removesuffix(".experts")
            traced = (node for module in modules for node in self._modules[module, "MatMul"])
            products = [node for node in traced if _role(node) == role]
        if (product := _only(products, linear.name)).data.get("transpose_b") != "true":
            raise unlike(linear.name)
        return product

    def _check_nodes(self, description: Description) -> None:
        kinds = [node.kind for node in self._nodes]
        if "FakeQuantize" in kinds or any(_ADDED_BY_NNCF.search(n.name) for n in self._nodes):
            raise NotCoveredError("its quantization has added steps to the graph")
        cached = [
            each for each in description.parts(Attention) if self._is_direct or each.source is None
        ]
        recurrent = sum(isinstance(state, Recurrent) for state in description.states)
        is_stateless = self._is_direct and isinstance(description, DraftHead)
        recurrent += len(description.parts(Indexer)) + len(description.ngram_tables)
        if kinds.count("ReadValue") != (0 if is_stateless else 2 * len(cached) + recurrent):
            raise unlike("the cache")
        known = set(map(self._product, description.matrices))
        for node in self._nodes:
            if node.kind == "MatMul" and node not in known and not _WEIGHTLESS.search(node.name):
                raise unlike(node.name.removeprefix(MODULE_PREFIX).partition("/")[0])

    def _integers(self, product: Node, linear: Linear) -> Quantized:
        """Matches (integers - zero points) * scales."""
        if product.kind != "Multiply":
            raise NotCoveredError("its weights are not integers")
        centred, scales = product.input(0), product.input(1).tensor(linear.name)
        has_zero_points = centred.kind == "Subtract"
        integers = (centred.input(0) if has_zero_points else centred).tensor(linear.name)
        *per_group, group = integers.shape or (0,)
        *leading, rows = *linear.shape[:-1], math.prod(linear.shape[:-1])
        if (per_group[: len(leading)], integers.size) != (leading, rows * linear.inputs):
            raise unlike(linear.name)

        def for_each_group(values: NDArray[Any]) -> NDArray[Any]:
            try:
                return np.broadcast_to(values, (*per_group, 1)).reshape(rows, -1)
            except ValueError:
                raise unlike(linear.name) from None

        place = integers.data.ctypes.data, scales.data.ctypes.data
        is_mxfp4 = (integers.kind, scales.kind, group) == ("f4e2m1", "f8e8m0", mxfp4.GROUP)
        if is_mxfp4 and not has_zero_points:
            nibbles, exponents = integers.data.reshape(rows, -1), for_each_group(scales.words)
            form = mxfp4.format_of(linear.inputs)
            return Quantized(form, place, lambda at: mxfp4.matrix_of(nibbles[at], exponents[at]))
        bits, is_signed = BITS[integers.kind], integers.kind[0] == "i"
        starts_bytes = not linear.stack or linear.inputs * bits % 8 == 0
        if integers.kind[0] not in "iu" or scales.kind != "f16" or not starts_bytes:
            raise unlike(linear.name)
        zero_points = np.zeros(1, np.int16)
        if has_zero_points:
            given = centred.input(1).tensor(linear.name)
            if given.kind != integers.kind:
                raise unlike(linear.name)
            zero_points = integer_values(given.data, bits, is_signed, *given.shape)
        matrix = Matrix(
            WeightFormat.of(bits, linear.inputs, group),
            is_signed,
            integers.data,
            for_each_group(scales.words.view(np.float16)),
            for_each_group(zero_points),
        )
        return Quantized(matrix.format, place, matrix.part)

    def _held(self, values: Any, name: str) -> Floats:
        """Finds the graph's own copy of some numbers, which may be rounded."""
        expected, size = np.array(values, np.float32), len(values)
        small = (n for n in self._nodes if n.data.get("size") in (str(2 * size), str(4 * size)))
        tensors = (node.tensor(name) for node in small if node.is_float_constant)
        held = [each.floats().reshape(-1) for each in tensors if each.size == size]
        if not (near := [each for each in held if np.allclose(each, expected, _ROUNDING, 1e-7)]):
            raise unlike(name)
        return min(near, key=lambda each: float(np.abs(each - expected).sum()))


def _tensor(linear: Linear, integers: Quantized) -> Tensor:
    shape = linear.shape
    return Tensor("f32", shape, lambda: integers.read().floats().reshape(shape), lambda: integers)


def _role(product: Node) -> str:
    """Tracing names the three products of all experts for one module."""
    if any(later.kind == "Slice" for reader in product.readers for later in reader.readers):
        return "gate_up_proj"
    if any(reader.kind in ("Swish", "Gelu") for reader in product.readers):
        return "gate_proj"
    return "down_proj" if product.input(0).kind == "Multiply" else "up_proj"


def _operand(nodes: list[Node], shape: tuple[int, ...], name: str) -> Floats:
    """Finds the one constant of this size that any of the nodes reads."""
    sources = (node.input(port) for node in nodes for port in node.inputs)
    tensors = [each.tensor(name) for each in sources if each.is_float_constant]
    found = [each for each in tensors if each.size == math.prod(shape)]
    return _only(found, name).floats().reshape(shape)


def _shaped(values: Floats, shape: tuple[int, ...], name: str) -> Floats:
    if values.squeeze().shape != tuple(size for size in shape if size != 1):
        raise unlike(name)
    return values.reshape(shape)


def _only(found: list[T], name: str) -> T:
    if len(found) != 1:
        raise unlike(name)
    return found[0]
