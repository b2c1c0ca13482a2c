"""The nodes that read a checkpoint's tensors, named so that rounding and reading find them."""

from collections.abc import Mapping

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers import mxfp4
from intel_spec.models.readers.index import TensorIndex
from intel_spec.models.readers.ir import CONSTANT_PREFIX, KEPT_SUFFIX, MODULE_PREFIX
from intel_spec.models.readers.stacks import SCALES
from intel_spec.models.readers.tensors import Floats, Tensor


class Tensors:
    """Makes the nodes of a checkpoint's tensors, each of them once."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = TensorIndex(tensors)
        self._matrices: dict[str, ov.Node] = {}
        self._products: dict[tuple[str, str], ov.Node] = {}

    def embed(self, table: Linear, ids: ov.Node) -> ov.Node:
        return named(self.rows(table, ids), table.name, "Gather")

    def rows(self, table: Linear, ids: ov.Node) -> ov.Node:
        rows = self._matrix(table)
        rows = opset.reshape(rows, [-1, table.inputs], False) if table.stack else rows
        return opset.gather(rows, ids, 0)

    def linear(self, linear: Linear, source: ov.Node) -> ov.Node:
        """The parts of a joined matrix share one product. A stack's is [expert, token, row]."""
        if not (result := self._products.get(key := (linear.name, source.get_name()))):
            is_kept = linear.keeps_floats or f"{linear.name}.weight{SCALES}" in self._tensors
            result = opset.matmul(source, self._matrix(linear), False, True)
            result = named(result, linear.name, f"MatMul{KEPT_SUFFIX}" if is_kept else "MatMul")
            if linear.has_bias:
                bias = self._tensors.bias(linear)
                result = named(
                    opset.add(result, bias[:, None] if linear.stack else _like(bias, result)),
                    linear.name,
                    "Add",
                )
            self._products[key] = result
        if isinstance(part := linear.part, range):
            return opset.slice(result, [part.start], [part.stop], [1], [2])
        return opset.gather(result, np.array(part), 2) if part else result

    def norm(self, norm: Norm, source: ov.Node) -> ov.Node:
        if (key := (norm.name, source.get_name())) not in self._products:
            self._products[key] = self._norm(norm, source)
        return self._products[key]

    def _norm(self, norm: Norm, source: ov.Node) -> ov.Node:
        if norm.is_centred:
            normed = opset.mvn(source, np.array([-1]), True, norm.epsilon, "inside_sqrt")
        else:
            squares = opset.reduce_mean(opset.power(source, np.float32(2)), [-1], keep_dims=True)
            root = opset.sqrt(opset.add(squares, np.float32(norm.epsilon)))
            normed = opset.multiply(source, opset.divide(np.float32(1), root))
        if not norm.has_weights:
            return normed
        weights = self._tensors.norm_weights(norm)
        if norm.groups > 1:  # the GPU's fused norm would give every group the first one's weights
            leading = [0] * (len(source.get_output_partial_shape(0)) - 2)
            flat = opset.reshape(normed, [*leading, norm.width], True)
            flat = named(opset.multiply(_like(weights, flat), flat), norm.name, "Multiply")
            return opset.reshape(flat, [*leading, norm.groups, norm.size], True)
        result = named(opset.multiply(_like(weights, source), normed), norm.name, "Multiply")
        if not norm.is_centred:
            return result
        return named(opset.add(result, _like(self._tensors.bias(norm), source)), norm.name, "Add")

    def vector(self, vector: Vector, *shape: int) -> ov.Node:
        values = self._tensors.vector(vector).reshape(shape or vector.shape)
        return opset.constant(values, name=CONSTANT_PREFIX + vector.name)

    def _matrix(self, linear: Linear) -> ov.Node:
        name = f"{linear.tied_to or linear.name}.weight"
        if name not in self._matrices:
            if name + SCALES in self._tensors:
                groups = *linear.shape[:-1], linear.inputs // mxfp4.GROUP
                values = self._constant(name, (*groups, mxfp4.GROUP))
                product = opset.multiply(values, self._constant(name + SCALES, (*groups, 1)))
                self._matrices[name] = opset.reshape(product, list(linear.shape), False)
            else:
                self._matrices[name] = self._constant(name, linear.shape)
        return self._matrices[name]

    def _constant(self, name: str, shape: tuple[int, ...]) -> ov.Node:
        """It is the tensor's own memory."""
        tensor = self._tensors[name]
        memory = ov.Tensor(tensor.data, ov.Shape(shape), getattr(ov.Type, tensor.kind))
        node = ov.op.Constant(memory, shared_memory=True)
        node.set_friendly_name(CONSTANT_PREFIX + name)
        if tensor.kind != "f32":
            node = opset.convert(node, ov.Type.f32)
        if tensor.kind in ("f16", "bf16"):
            node.get_rt_info()["decompression_0"] = ""  # or a plugin would widen it all at once
        return node


def named(node: ov.Node, module: str, kind: str) -> ov.Node:
    node.set_friendly_name(f"{MODULE_PREFIX}{module}/{kind}")
    return node


def _like(values: Floats, node: ov.Node) -> Floats:
    return values.reshape(*[1] * (len(node.get_output_partial_shape(0)) - 1), -1)
