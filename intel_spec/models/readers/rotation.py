"""A rotation that is folded into a matrix, and that its inputs must get too."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_LARGEST_FACTOR = 64


@dataclass(frozen=True, eq=False)
class Rotation:
    """Multiplies by signs, and then takes the orthonormal Hadamard transform of each block."""

    block: int
    signs: NDArray[np.float32]

    def undo(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Gives the rows that meet inputs which are not rotated."""
        values, done = rows, 1
        while done < self.block:  # the transform is a Kronecker product of smaller ones
            factor = _sylvester(min(self.block // done, _LARGEST_FACTOR))
            if done == 1:
                values = values.reshape(-1, len(factor)) @ factor
            else:
                values = factor @ values.reshape(-1, len(factor), done)
            done *= len(factor)
        return values.reshape(rows.shape) * (self.signs * np.float32(self.block**-0.5))


def _sylvester(size: int) -> NDArray[np.float32]:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix
