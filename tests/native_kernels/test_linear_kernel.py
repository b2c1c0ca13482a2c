import functools

import numpy as np
import openvino as ov
import openvino.opset15 as opset
import pytest

from intel_spec.kernels.executor import (
    NONE,
    load_executor,
)
from intel_spec.kernels.ops import Ops
from intel_spec.kernels.weights import pack, read_matrix
from support.instruction_sets import each_instruction_set, each_vector_set
from support.programs import run_operations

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
    for tokens in *range(1, 15), 18, 48, 49, 101:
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


def in_the_executor(instruction_set, weights, x):
    """Only the executor rounds the inputs of 8-bit weights to bytes."""
    executor, source = load_executor(), opset.parameter([-1, weights.inputs], ov.Type.f32)
    matrix = read_matrix(weights.matmul(source))
    panels = np.zeros(executor.packed_bytes(matrix.format, weights.rows), np.uint8)
    executor.pack(matrix, np.arange(weights.rows), panels)
    fields = {"type": "INT8", "group": matrix.format.group, "rows": weights.rows}
    fields |= {"has_byte_inputs": True, "other": NONE, "bias": NONE}
    product = executor.operation("Product", 1, **fields)
    return run_operations(instruction_set, [product], [weights.inputs, weights.rows], panels, x)


def with_outliers(inputs):
    """Each token has its own number of them, of any size. Some tokens are extreme or have ties."""
    generator, x = np.random.default_rng(2), activations(30, inputs)
    for count, row in enumerate(x[:24]):
        row[generator.choice(inputs, count)] *= 10 ** generator.uniform(0, 5, count)
    x[24], x[25], x[26] = 0, 1, -1
    x[27, :], x[27, ::32] = 1, 1e4
    x[28], x[29] = -x[27], np.arange(inputs) % 64 == 5
    return x


@each_vector_set
@pytest.mark.parametrize("kind", ["u8", "i8"])
@pytest.mark.parametrize(("inputs", "group"), SHAPES)
def test_inputs_with_outliers_equal_the_reference(instruction_set, kind, inputs, group):
    weights, x = Weights(kind, inputs, group), with_outliers(inputs)
    expected = in_the_executor("reference", weights, x)
    for tokens in *range(1, 15), 30:
        actual = in_the_executor(instruction_set, weights, x[-tokens:])
        np.testing.assert_array_equal(actual, expected[-tokens:])


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(("outliers", "is_kept"), [(4, True), (5, False)])
def test_four_outliers_in_a_block_leave_the_rest_their_bits(outliers, is_kept):
    weights, x = Weights("u8", 256, 256), np.random.default_rng(3).uniform(-1, 1, (8, 256))
    weights.integers[..., : 4 * outliers : 4] = weights.zero_points  # so that only the rest count
    x[:, : 4 * outliers : 4] = 200
    exact = x @ weights.floats.T
    error = np.linalg.norm(in_the_executor("reference", weights, x) - exact) / np.linalg.norm(exact)
    assert error < 0.005 if is_kept else error > 0.1
