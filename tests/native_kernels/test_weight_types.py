"""Every weight type: its panels, its size, and its products on each instruction set."""

import functools

import numpy as np
import pytest

from intel_spec.kernels.arithmetic import Matrix, WeightFormat
from intel_spec.kernels.executor import (
    NONE,
    load_executor,
)
from intel_spec.kernels.grids import packed_grid
from intel_spec.kernels.weight_types import WeightType
from intel_spec.models.gguf.quants import QUANTS
from intel_spec.models.readers import floats
from support.blocks import dequantize, random_rows
from support.instruction_sets import each_instruction_set, each_vector_set
from support.programs import run_operations

pytestmark = pytest.mark.usefixtures("library")

ROWS = 37
KINDS = [kind for kind in QUANTS if kind != "Q8_0"]  # which is held as INT8
CODED = [kind for kind in KINDS if QUANTS[kind].block > 1]


def product(instruction_set, matrix, inputs, **changes):
    kind, width, group = matrix.format
    panels = matrix.panels(np.arange(matrix.rows))
    blob = np.concatenate([panels, packed_grid(kind).view(np.uint8)])
    fields = {"type": kind.name, "group": group, "rows": matrix.rows, "grid": panels.size}
    step = load_executor().operation("Product", 1, other=NONE, bias=NONE, **fields | changes)
    return run_operations(instruction_set, [step], [width, matrix.rows], blob, inputs)


@functools.cache
def sample(kind):
    """Where its blocks allow that, a row ends within a span, or within a block of floats."""
    inputs = {1: 75, 256: 512}.get(QUANTS[kind].block, 384)
    rows = random_rows(kind, ROWS, inputs)
    matrix, x = QUANTS[kind].matrix(rows), np.random.default_rng(1).standard_t(3, (50, inputs))
    return matrix, x, dequantize(rows, kind), product("reference", matrix, x)


def test_the_library_has_the_types_that_python_has():
    assert set(load_executor().type_codes) == set(WeightType)


@pytest.mark.parametrize("kind", [each for each in WeightType if "INT" in each.name])
def test_packed_integers_are_read_as_python_reads_them(kind):
    random, executor = np.random.default_rng(0), load_executor()
    weights = random.integers(0, 256, ROWS * 64 * kind.bits // 8, np.uint8)
    scales, points = random.integers(1, 16, (2, ROWS, 2))
    matrix = Matrix(WeightFormat(kind, 64, 32), kind.bits == 8, weights, scales / 8, points)
    panels = np.zeros(executor.packed_bytes(matrix.format, ROWS), np.uint8)
    executor.pack(matrix, np.arange(ROWS), panels)
    rows = executor.unpack(matrix.format, packed_grid(kind), panels, ROWS)
    np.testing.assert_array_equal(rows, matrix.floats())


@pytest.mark.parametrize("kind", QUANTS)
def test_panels_hold_the_files_own_weights_in_about_its_bytes(kind):
    rows = random_rows(kind, 32, 2048)
    matrix = QUANTS[kind].matrix(rows)
    np.testing.assert_array_equal(matrix.floats(), dequantize(rows, kind))
    most = {"IQ1_S": 1.17, "IQ1_M": 1.18, "IQ2_S": 1.15}.get(kind, 1.07)  # those are held as trits
    assert load_executor().packed_bytes(matrix.format, 32) <= most * rows.size


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_follows_the_float_product(kind):
    _, x, weights, actual = sample(kind)
    error = np.linalg.norm(actual - x @ weights.T) / np.linalg.norm(actual)
    assert error < (1.5e-2 if kind in CODED else 1e-6)


@each_vector_set
def test_every_instruction_set_equals_the_reference_for_any_number_of_tokens(instruction_set):
    for kind in KINDS:
        matrix, x, _, expected = sample(kind)
        for tokens in *range(1, 15), 17, 50:
            actual = product(instruction_set, matrix, x[-tokens:])
            np.testing.assert_array_equal(actual, expected[-tokens:], f"{kind}, {tokens} tokens")


@each_instruction_set
def test_the_largest_products_overflow_no_sum(instruction_set):
    """Blocks of one repeated byte have weights that are all alike, and some are the largest."""
    x = np.array([[127.0] * 256, [-127.0] * 256] * 7)
    for kind in CODED:
        size = 256 // QUANTS[kind].block * QUANTS[kind].block_bytes
        rows = np.arange(256, dtype=np.uint8).repeat(size).reshape(256, size)
        blocks, usual = rows.reshape(-1, QUANTS[kind].block_bytes), random_rows(kind, 1, 256)[0]
        with np.errstate(all="ignore"):
            is_sound = np.abs(dequantize(blocks, kind)).max(axis=1) < 1e20
        blocks[~is_sound, :2] = usual[:2]  # which is the factor of most types
        with np.errstate(all="ignore"):
            rows = rows[np.abs(dequantize(rows, kind)).max(axis=1) < 1e20]
        weights = dequantize(rows, kind).astype(np.float64)
        for tokens in 1, 14:
            error = product(instruction_set, QUANTS[kind].matrix(rows), x[:tokens])
            error = np.abs(error - x[:tokens] @ weights.T)
            assert (error <= 1e-3 * 127 * np.abs(weights).sum(axis=1) + 1e-30).all(), kind


@each_instruction_set
def test_each_group_of_fp8_has_its_own_scale(instruction_set):
    rows, random = random_rows("F8_E4M3", ROWS, 288), np.random.default_rng(0)
    scales, x = random.uniform(1, 2, (ROWS, 3)).astype(np.float32), random.normal(size=(7, 288))
    weights = dequantize(rows, "F8_E4M3") * scales.repeat(128, axis=1)[:, :288]
    matrix = floats.matrix_of(floats.format_of(WeightType.FP8, 288, 128), rows, scales)
    actual = product(instruction_set, matrix, x)
    np.testing.assert_allclose(actual, x @ weights.T, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"group": 128}, "groups are not those of its type"), ({"grid": 2**20}, "outside the blob")],
)
def test_a_coded_matrix_that_does_not_fit_is_refused(changes, message):
    matrix, x, *_ = sample("IQ3_S")
    with pytest.raises(ValueError, match=message):
        product("reference", matrix, x, **changes)
