"""What a matrix is multiplied by, and how its columns can make up for each other's errors."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from intel_spec.models.readers.tensors import Floats

_DIRECTIONS, _SPARE_DIRECTIONS = 32, 16
_TRUST = 0.4  # in a direction's strength, since real text shares it only in part
_LOUDEST_TOKEN = 4.0  # times the median's energy
_FIRST_TOKENS, _LOUDEST_FIRST = 3.0, 10.0  # the weight of each, and its limit against all others
_SINGLE_COLUMNS, _STEP_COLUMNS = 16, 32


@dataclass(frozen=True)
class Step:
    """Some columns that are rounded together."""

    columns: NDArray[np.intp]
    directions: Floats  # [direction, column]: what their errors add to each direction's
    response: Floats  # [column, direction]: how far they move against each direction's error


@dataclass(frozen=True)
class Feedback:
    """The order in which to round a matrix's columns, as GPTQ does for a covariance of low rank."""

    steps: list[Step]
    importance: Floats  # of each column's error, once the later columns have made up for it


@dataclass(frozen=True)
class Inputs:
    """The second moments of a matrix's inputs, as diag(own) + directions @ directions.T."""

    own: Floats  # [column]
    directions: Floats  # [column, direction]

    @classmethod
    def of(cls, values: Floats) -> "Inputs | None":
        """`values` are [text, token, column]. None means that they tell nothing.

        A text's first token is kept apart. Its inputs can be a thousand times as large as the
        others', and every later token attends to it.
        """
        firsts, others = values[:, 0], values[:, 1:].reshape(-1, values.shape[-1])
        usual = float(np.median(_energies(others)))
        if not (usual and np.isfinite(_energies(values)).all()):
            return None
        unit = (usual * len(others) / values.shape[-1]) ** 0.5
        others = _limited(others, _LOUDEST_TOKEN * usual) / unit
        firsts = _limited(firsts * _FIRST_TOKENS**0.5, _LOUDEST_FIRST * usual * len(others)) / unit
        energies = _energies(others.T)
        sizes = np.sqrt(energies + 0.05 * energies.mean())
        directions = _strongest_directions(others / sizes) * sizes[:, None]
        own = sizes**2 - _energies(directions)
        # A column that is quiet here may be loud on real text.
        return cls(own + own.mean(), np.hstack([directions * _TRUST**0.5, firsts.T]))

    def feedback(self) -> Feedback:
        """The loudest columns go first, so that the most columns are left to make up for them."""
        order = np.argsort(-self.own - _energies(self.directions), kind="stable")
        singles = min(_SINGLE_COLUMNS, len(order))
        bounds = [*range(singles), *range(singles, len(order), _STEP_COLUMNS), len(order)]
        steps, importance = [], np.empty_like(self.own)
        # What the directions' errors still cost when all later columns move to cancel them.
        costs = np.eye(self.directions.shape[1])
        for start, end in reversed(list(pairwise(bounds))):
            columns = order[start:end]
            weighed = (directions := self.directions[columns]) @ costs
            hessian = weighed @ directions.T + np.diag(self.own[columns])
            response = np.linalg.solve(hessian, weighed)
            costs -= weighed.T @ response
            importance[columns] = np.diag(hessian)
            steps.append(Step(columns, directions.T.copy(), response.astype(np.float32)))
        return Feedback(steps[::-1], importance)


def _energies(rows: Floats) -> Floats:
    return np.asarray(np.einsum("...i,...i->...", rows, rows))


def _limited(rows: Floats, energy: float) -> Floats:
    return np.asarray(rows * np.sqrt(energy / np.maximum(_energies(rows), energy))[:, None])


def _strongest_directions(rows: Floats) -> Floats:
    """A randomized SVD. Each direction is as long as its singular value."""
    shape = rows.shape[1], _DIRECTIONS + _SPARE_DIRECTIONS
    sketch = rows @ np.random.default_rng(0).standard_normal(shape, np.float32)
    sketch = rows @ (rows.T @ np.linalg.qr(sketch)[0])
    reduced = np.linalg.qr(sketch)[0].T @ rows
    return np.asarray(reduced.T @ np.linalg.eigh(reduced @ reduced.T)[1][:, -_DIRECTIONS:])
