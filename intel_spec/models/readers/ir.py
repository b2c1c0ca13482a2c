"""Reads the integer weights of an OpenVINO IR that we or optimum-intel wrote, without OpenVINO.

A graph that is not plainly its description is left to OpenVINO, with the reason.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from intel_spec.errors import summarize
from intel_spec.kernels.arithmetic import Matrix, WeightFormat, integer_values
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.models.description import Description, Linear, Norm
from intel_spec.models.readers.integers import Stored
from intel_spec.models.readers.tensors import (
    BITS,
    FLOAT_KINDS,
    Floats,
    Tensor,
    cut_tensor,
    damaged,
    map_file,
)

MODULE_PREFIX = "__module."  # optimum-intel names a node for the module that it came from
DIRECT_MARK = "intel_spec_direct"  # in the runtime information of a graph that we have built

_VIEWS = ("Convert", "Reshape")
_ADDED_BY_NNCF = re.compile("awq_mul|smooth_quant|lora")
_ROUNDING = 1e-2  # a constant may have been through bf16 or f16


@dataclass(eq=False)
class _Node:
    kind: str
    name: str
    data: dict[str, str]
    inputs: dict[int, "_Node"] = field(default_factory=dict, repr=False)
    readers: list["_Node"] = field(default_factory=list, repr=False)


class IrWeights:
    def __init__(self, graph: Path) -> None:
        self._file = graph.with_suffix(".bin")
        self._data = map_file(self._file)
        try:
            root = ElementTree.parse(graph).getroot()
            self._nodes = _read_nodes(root)
        except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
            raise damaged(graph, summarize(error)) from error
        self._is_direct = root.find(f"rt_info/{DIRECT_MARK}") is not None
        self._modules: dict[tuple[str, str], list[_Node]] = defaultdict(list)
        for node in self._nodes:
            module = node.name.removeprefix(MODULE_PREFIX).partition("/")[0]
            self._modules[module, node.kind].append(node)

    def fit(self, description: Description) -> Description:
        self._check_nodes(description)
        ropes = {
            rope: replace(rope, frequencies=tuple(self._held(rope.frequencies, "RoPE").tolist()))
            for rope in description.ropes
        }
        blocks = []
        for block in description.blocks:
            rope, cap = block.mixer.rope, block.mixer.cap * self._is_direct  # tracing loses it
            blocks.append(
                replace(block, mixer=replace(block.mixer, rope=rope and ropes[rope], cap=cap))
            )
        scale = description.embedding_scale
        scale = scale if scale == 1 else self._held([scale], "embedding scale").item()
        return replace(description, blocks=tuple(blocks), embedding_scale=scale)

    def embedding(self, linear: Linear) -> Stored:
        gathers = self._modules[linear.name, "Gather"]
        return self._integers(_input(_only(gathers, linear.name), 0), linear)

    def matrix(self, linear: Linear) -> Stored:
        product = _only(self._modules[linear.name, "MatMul"], linear.name)
        if (product.data.get("transpose_a"), product.data.get("transpose_b")) != ("false", "true"):
            raise _unlike(linear.name)
        return self._integers(_input(product, 1), linear)

    def bias(self, linear: Linear) -> Floats:
        product = _only(self._modules[linear.name, "MatMul"], linear.name)
        sums = [reader for reader in product.readers if reader.kind == "Add"]
        return self._operand(sums, linear.rows, linear.name)

    def norm_weights(self, norm: Norm) -> Floats:
        return self._operand(self._modules[norm.name, "Multiply"], norm.size, norm.name)

    def norm_bias(self, norm: Norm) -> Floats:
        return self._operand(self._modules[norm.name, "Add"], norm.size, norm.name)

    def _check_nodes(self, description: Description) -> None:
        kinds = [node.kind for node in self._nodes]
        if "FakeQuantize" in kinds or any(_ADDED_BY_NNCF.search(n.name) for n in self._nodes):
            raise NotCoveredError("its quantization has added steps to the graph")
        states = [n.data.get("variable_id", "") for n in self._nodes if n.kind == "ReadValue"]
        if ["past_key_values" in name for name in states] != [True] * 2 * len(description.blocks):
            raise _unlike("the cache")
        known = {linear.name for linear in (*description.linears(), description.head)}
        for module, kind in self._modules:
            if kind == "MatMul" and module not in known and "rotary_emb" not in module:
                raise _unlike(module)

    def _integers(self, product: _Node, linear: Linear) -> Stored:
        """Matches (integers - zero points) * scales."""
        if product.kind != "Multiply":
            raise NotCoveredError("its weights are not integers")
        centred, scales = _input(product, 0), self._tensor(_input(product, 1), linear.name)
        has_zero_points = centred.kind == "Subtract"
        integers = self._tensor(_input(centred, 0) if has_zero_points else centred, linear.name)
        *per_group, group = integers.shape or (0,)
        if (
            integers.kind in FLOAT_KINDS
            or scales.kind != "f16"
            or (per_group[:1], integers.size) != ([linear.rows], linear.rows * linear.inputs)
        ):
            raise _unlike(linear.name)
        bits, is_signed = BITS[integers.kind], integers.kind.startswith("i")
        zero_points = np.zeros(1, np.int16)
        if has_zero_points:
            given = self._tensor(_input(centred, 1), linear.name)
            if given.kind != integers.kind:
                raise _unlike(linear.name)
            zero_points = integer_values(given.data, bits, is_signed, given.size).reshape(
                given.shape
            )

        def for_each_group(values: NDArray[Any]) -> NDArray[Any]:
            try:
                return np.broadcast_to(values, (*per_group, 1)).reshape(linear.rows, -1)
            except ValueError:
                raise _unlike(linear.name) from None

        matrix = Matrix(
            WeightFormat.of(bits, linear.inputs, group),
            is_signed,
            integers.data,
            for_each_group(scales.data.view(np.float16).reshape(scales.shape)),
            for_each_group(zero_points),
        )
        place = integers.data.ctypes.data, scales.data.ctypes.data
        return Stored(matrix.format, place, lambda: matrix)

    def _operand(self, nodes: list[_Node], size: int, name: str) -> Floats:
        """Finds the one constant of this size that any of the nodes reads."""
        sources = (_input(node, port) for node in nodes for port in node.inputs)
        tensors = [self._tensor(each, name) for each in sources if _is_float_constant(each)]
        if len(found := [each for each in tensors if each.size == size]) != 1:
            raise _unlike(name)
        return found[0].floats().reshape(-1)

    def _held(self, values: Any, name: str) -> Floats:
        """Finds the graph's own copy of some numbers, which may be rounded."""
        expected, size = np.array(values, np.float32), len(values)
        small = (n for n in self._nodes if n.data.get("size") in (str(2 * size), str(4 * size)))
        tensors = (self._tensor(node, name) for node in small if _is_float_constant(node))
        held = [each.floats().reshape(-1) for each in tensors if each.size == size]
        if not (near := [each for each in held if np.allclose(each, expected, _ROUNDING, 1e-7)]):
            raise _unlike(name)
        return min(near, key=lambda each: float(np.abs(each - expected).sum()))

    def _tensor(self, node: _Node, name: str) -> Tensor:
        if node.kind != "Const" or (kind := node.data.get("element_type", "")) not in BITS:
            raise _unlike(name)
        try:
            shape = [int(size) for size in node.data["shape"].split(",") if size.strip()]
            begin, size = int(node.data["offset"]), int(node.data["size"])
        except (KeyError, ValueError):
            raise damaged(self._file, f"{node.name} has no valid shape or place") from None
        return cut_tensor(self._file, self._data, node.name, kind, shape, begin, begin + size)


def _read_nodes(root: ElementTree.Element) -> list[_Node]:
    nodes = {}
    for layer in root.iterfind("layers/layer"):
        data = layer.find("data")
        attributes = {} if data is None else data.attrib
        nodes[layer.attrib["id"]] = _Node(layer.attrib["type"], layer.attrib["name"], attributes)
    for edge in root.iterfind("edges/edge"):
        source, reader = nodes[edge.attrib["from-layer"]], nodes[edge.attrib["to-layer"]]
        reader.inputs[int(edge.attrib["to-port"])] = source
        source.readers.append(reader)
    return list(nodes.values())


def _input(node: _Node, port: int) -> _Node:
    """Looks through casts and reshapes. A damaged graph may have them in a circle."""
    source = node.inputs.get(port)
    for _ in range(8):
        if source and source.kind not in _VIEWS:
            return source
        source = source and source.inputs.get(0)
    raise _unlike(node.name)


def _only(nodes: list[_Node], name: str) -> _Node:
    if len(nodes) != 1:
        raise _unlike(name)
    return nodes[0]


def _is_float_constant(node: _Node) -> bool:
    return node.kind == "Const" and node.data.get("element_type") in FLOAT_KINDS


def _unlike(name: str) -> NotCoveredError:
    return NotCoveredError(f"its graph differs from its config at {name[:100]}")
