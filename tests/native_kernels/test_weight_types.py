"""Python's rows of traits, held to those of the compiled library."""

import numpy as np
import pytest

from intel_spec.kernels.arithmetic import Matrix, WeightFormat
from intel_spec.kernels.executor import AXES, Buffer, LayerCache, Program, c_array, load_executor
from intel_spec.kernels.weight_types import WeightType

pytestmark = pytest.mark.usefixtures("library")

ROWS, INPUTS, GROUP = 20, 64, 32


@pytest.mark.parametrize("kind", WeightType)
def test_the_executor_reads_a_packed_row_as_python_does(kind):
    random, executor = np.random.default_rng(0), load_executor()
    weights = random.integers(0, 256, ROWS * INPUTS * kind.bits // 8, np.uint8)
    scales, points = random.integers(1, 16, (2, ROWS, INPUTS // GROUP))
    matrix = Matrix(WeightFormat(kind, INPUTS, GROUP), kind.bits == 8, weights, scales / 8, points)
    panels = np.zeros(executor.packed_bytes(matrix.format, ROWS), np.uint8)
    executor.pack(matrix, np.arange(ROWS), panels)

    embed = executor.operation("Embed", 0, type=kind.name, group=GROUP, rows=ROWS)
    program = Program("reference", [embed], [Buffer(INPUTS, False)], [], panels)
    layout = {
        "token_ids": range(ROWS),
        "positions": [0] * AXES * ROWS,
        "parents": [-1] * ROWS,
        "picked": [],
        "past_lengths": [0],
        "token_begins": [0, ROWS],
        "pages": [0],
        "page_begins": [0, 1],
    }
    [rows] = program.run(layout, c_array(LayerCache, []), [0], 1)
    np.testing.assert_array_equal(rows, matrix.floats())
