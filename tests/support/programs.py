"""Runs a few operations in the executor, with no model."""

import numpy as np

from intel_spec.kernels.executor import (
    AXES,
    Buffer,
    LayerCache,
    Program,
    Team,
    c_array,
    load_executor,
)


def run_operations(instruction_set, operations, widths, blob, inputs):
    """The inputs come as the tokens' embeddings, in the first buffer. Gives the last."""
    insert = load_executor().operation("Insert", 0)
    buffers = [Buffer(width, False) for width in widths]
    program = Program(instruction_set, [insert, *operations], buffers, [], blob)
    tokens = len(inputs)
    layout = {
        "token_ids": [0] * tokens,
        "positions": [0] * AXES * tokens,
        "parents": [-1] * tokens,
        "picked": [],
        "past_lengths": [0],
        "token_begins": [0, tokens],
        "pages": [0, 0],
        "page_begins": [0, 2],
    }
    rows = list(np.array(inputs, np.float32))
    return program.run(layout, c_array(LayerCache, []), [len(widths) - 1], Team(1), (), rows)[0]
