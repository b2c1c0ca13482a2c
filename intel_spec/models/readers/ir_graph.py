"""The nodes and constants of an OpenVINO IR, read without OpenVINO."""

from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from intel_spec.errors import summarize
from intel_spec.kernels.arithmetic import Bytes, integer_values
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.models.readers.tensors import (
    BITS,
    FLOAT_KINDS,
    Floats,
    Tensor,
    cut_tensor,
    damaged,
    map_file,
)

DIRECT_MARK = "intel_spec_direct"  # in the runtime information of a graph that we have built

_VIEWS = ("Convert", "Reshape")


@dataclass(eq=False)
class Node:
    """One layer of a graph's XML file, with the nodes that it reads and that read it."""

    kind: str
    name: str
    data: dict[str, str]
    weights: tuple[Path, Bytes] = field(repr=False)  # the graph's .bin file
    inputs: dict[int, "Node"] = field(default_factory=dict, repr=False)
    readers: list["Node"] = field(default_factory=list, repr=False)

    @property
    def is_float_constant(self) -> bool:
        return self.kind == "Const" and self.data.get("element_type") in FLOAT_KINDS

    def input(self, port: int) -> "Node":
        """Looks through casts and reshapes. A damaged graph may have them in a circle."""
        source = self.inputs.get(port)
        for _ in range(8):
            if source and source.kind not in _VIEWS:
                return source
            source = source and source.inputs.get(0)
        raise unlike(self.name)

    def tensor(self, module: str) -> Tensor:
        if self.kind != "Const" or (kind := self.data.get("element_type", "")) not in BITS:
            raise unlike(module)
        try:
            shape = [int(size) for size in self.data["shape"].split(",") if size.strip()]
            begin, size = int(self.data["offset"]), int(self.data["size"])
        except (KeyError, ValueError):
            raise damaged(self.weights[0], f"{self.name} has no valid shape or place") from None
        return cut_tensor(*self.weights, self.name, kind, shape, begin, begin + size)

    def floats(self, module: str, depth: int = 2) -> Floats:
        """Evaluates a constant, which may be (integers - zero points) * scales."""
        if depth and (apply := {"Multiply": np.multiply, "Subtract": np.subtract}.get(self.kind)):
            first, second = (self.input(port).floats(module, depth - 1) for port in (0, 1))
            if second.size > first.size or second.ndim not in (0, first.ndim):
                raise unlike(module)
            try:
                return np.asarray(apply(first, np.broadcast_to(second, first.shape)))
            except ValueError:
                raise unlike(module) from None
        if (tensor := self.tensor(module)).kind in FLOAT_KINDS:
            return tensor.floats()
        bits, is_signed = BITS[tensor.kind], tensor.kind[0] == "i"
        return integer_values(tensor.data, bits, is_signed, *tensor.shape).astype(np.float32)


def read_nodes(graph: Path) -> tuple[list[Node], bool]:
    """Also says whether our direct exporter has built the graph."""
    file = graph.with_suffix(".bin")
    weights, nodes = (file, map_file(file)), {}
    try:
        root = ElementTree.parse(graph).getroot()
        for layer in root.iterfind("layers/layer"):
            data, given = layer.find("data"), layer.attrib
            attributes = {} if data is None else data.attrib
            nodes[given["id"]] = Node(given["type"], given["name"], attributes, weights)
        for edge in root.iterfind("edges/edge"):
            source, reader = nodes[edge.attrib["from-layer"]], nodes[edge.attrib["to-layer"]]
            reader.inputs[int(edge.attrib["to-port"])] = source
            source.readers.append(reader)
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        raise damaged(graph, summarize(error)) from error
    return list(nodes.values()), root.find(f"rt_info/{DIRECT_MARK}") is not None


def unlike(name: str) -> NotCoveredError:
    return NotCoveredError(f"its graph differs from its config at {name[:100]}")
