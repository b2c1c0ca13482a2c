import functools

import numpy as np
import openvino as ov
import openvino.opset15 as opset
import pytest

from intel_spec.kernels.ops import Ops
from intel_spec.kernels.weights import pack, read_matrix
from support.instruction_sets import each_instruction_set, each_vector_set

RANGES = {"u8": (0, 255), "i8": (-128, 127), "u4": (0, 15), "i4": (-8, 7)}
# Inputs and group size. A group as long as the row is per channel.
SHAPES = [(256, 32), (192, 64), (256, 128), (576, 576), (1024, 1024), (72, 72), (33, 33)]


class Weights:
    """A compressed matrix, in a graph shaped as NNCF writes it."""

    def __init__(self, kind, inputs, group, rows=37, fill=None):
        generator = np.random.default_rng(inputs + rows)
        low, high = RANGES[kind]
        shape = (rows, inputs // group, group)
        self.kind = getattr(ov.Type, kind)
        self.integers = generator.integers(low, high + 1, shape)
        self.zero_points = generator.integers(0, high + 1, (*shape[:2], 1)) * (low == 0)
        self.scales = generator.uniform(-0.02, 0.02, (*shape[:2], 1)).astype(np.float16)
        if fill is not None:
            self.integers[:], self.scales[:] = fill, 1
            self.zero_points[:] = (high - fill) * (low == 0)
        self.rows, self.inputs = rows, inputs

    @property
    def centred(self):
        return (self.integers - self.zero_points).reshape(self.rows, -1)

    @property
    def floats(self):
        scaled = (self.integers - self.zero_points) * self.scales.astype(np.float64)
        return scaled.reshape(self.rows, -1)

    def matmul(self, source):
        def constant(values):
            node = ov.op.Constant(self.kind, ov.Shape(values.shape), values.ravel().tolist())
            return opset.convert(node, ov.Type.f16)

        node = constant(self.integers)
        if not self.kind.is_signed():
            node = opset.subtract(node, constant(self.zero_points))
        node = opset.multiply(node, opset.constant(self.scales))
        node = opset.convert(opset.reshape(node, [self.rows, self.inputs], False), ov.Type.f32)
        return opset.matmul(source, node, False, True)


def compile_linear(library, instruction_set, *stack, threads=2):
    source = opset.parameter([-1, stack[0].inputs], ov.Type.f32)
    matmuls = [weights.matmul(source) for weights in stack]
    matrices = [read_matrix(matmul) for matmul in matmuls]
    panels = pack(library, [matrices])[0].copy()  # with no slack, which would blind a sanitizer
    node = Ops(library, instruction_set).linear(source.output(0), matrices, panels)
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = ov.Core().compile_model(ov.Model(node.outputs(), [source]), "CPU", config)
    return lambda inputs: np.concatenate(compiled(inputs.astype(np.float32)).to_tuple(), axis=1)


def activations(tokens, inputs):
    return np.random.default_rng(1).standard_t(3, (tokens, inputs)).astype(np.float32)


@functools.cache
def reference_product(library, kind, inputs, group):
    weights, x = Weights(kind, inputs, group), activations(101, inputs)
    return weights, x, compile_linear(library, "reference", weights)(x)


@pytest.mark.parametrize("kind", RANGES)
@pytest.mark.parametrize(("inputs", "group"), SHAPES)
def test_the_reference_follows_the_float_product(library, kind, inputs, group):
    weights, x, actual = reference_product(library, kind, inputs, group)
    exact = x @ weights.floats.T
    error = np.linalg.norm(actual - exact) / np.linalg.norm(exact)
    assert error < (1e-4 if kind in ("u8", "i8") else 1.5e-2)


@each_vector_set
@pytest.mark.parametrize("kind", RANGES)
@pytest.mark.parametrize(("inputs", "group"), SHAPES)
def test_every_instruction_set_equals_the_reference_for_any_number_of_tokens(
    library, instruction_set, kind, inputs, group
):
    weights, x, expected = reference_product(library, kind, inputs, group)
    linear = compile_linear(library, instruction_set, weights)
    for tokens in *range(1, 15), 48, 49, 101:
        np.testing.assert_array_equal(linear(x[-tokens:]), expected[-tokens:])


@each_instruction_set
@pytest.mark.parametrize("kind", RANGES)
@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize(("inputs", "group"), [(256, 32), (256, 128), (8192, 8192)])
def test_extreme_values_equal_int64_sums(library, instruction_set, kind, end, inputs, group):
    """Every product has the largest size, so a narrow sum would overflow."""
    weights = Weights(kind, inputs, group, rows=16, fill=RANGES[kind][end])
    peak = 32767 if kind in ("u8", "i8") else 127
    x = np.array([[peak] * inputs, [-peak] * inputs] * 7)
    exact = x.astype(np.int64) @ weights.centred.T
    linear = compile_linear(library, instruction_set, weights)
    for tokens in 1, 14:
        np.testing.assert_allclose(linear(x[:tokens]), exact[:tokens], rtol=2e-6)


@pytest.mark.parametrize("kind", RANGES)
def test_repacking_keeps_every_integer(library, kind):
    weights = Weights(kind, 96, 32)
    weights.scales[:] = 1
    peak = 32767 if kind in ("u8", "i8") else 127
    linear = compile_linear(library, library.instruction_sets[0], weights)
    np.testing.assert_array_equal(linear(np.eye(96) * peak), weights.centred.T * peak)


def test_a_stack_equals_its_matrices_alone_on_any_number_of_threads(library):
    stack, x = [Weights("u4", 512, 64, rows) for rows in (700, 5, 32)], activations(70, 512)
    best = library.instruction_sets[0]
    alone = [compile_linear(library, best, weights, threads=1)(x) for weights in stack]
    np.testing.assert_array_equal(compile_linear(library, best, *stack)(x), np.hstack(alone))


@pytest.mark.parametrize(("kind", "inputs"), [("u8", 128), ("u8", 8192), ("u4", 128)])
def test_a_long_pass_in_blocks_equals_single_steps(library, kind, inputs):
    """Wide rows get smaller slabs, and 400 tokens are more than are quantized at once."""
    weights, x = Weights(kind, inputs, 64, 1200 * 128 // inputs + 70), activations(400, inputs)
    linear = compile_linear(library, library.instruction_sets[0], weights)
    rows = [0, 23, 24, 47, 48, 383, 384, 399]
    np.testing.assert_array_equal(linear(x)[rows], np.vstack([linear(x[[n]]) for n in rows]))


@each_instruction_set
@pytest.mark.parametrize("kind", ["u8", "u4"])
def test_zeros_and_non_finite_values_stay_in_their_own_rows(library, instruction_set, kind):
    weights, x = Weights(kind, 128, 64), activations(4, 128)
    x[0], x[1, 7], x[2, 99] = 0, np.nan, np.inf
    linear = compile_linear(library, instruction_set, weights)
    result = linear(x)
    assert not result[0].any()
    assert not np.isfinite(result[1:3]).any()
    np.testing.assert_array_equal(result[3:], linear(x[3:]))
