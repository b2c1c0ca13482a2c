"""What the executor needs of a reader."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from intel_spec.kernels.arithmetic import Matrix, WeightFormat
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.weights import Linear, Norm, Vector
from intel_spec.models.readers.tensors import Floats


@dataclass(frozen=True)
class Stored:
    """Stands for a matrix that has been checked, and is read only when it is needed."""

    format: WeightFormat
    place: Hashable  # equal for the same bytes of a file, as of a tied head and its embedding
    read_rows: Callable[[slice], Matrix]  # those of a stack are counted through all its matrices

    def read(self) -> Matrix:
        return self.read_rows(slice(None))


class IntegerWeights(Protocol):
    def fit(self, description: Description) -> Description:
        """Returns the description with the numbers that the file really holds."""

    def embedding(self, linear: Linear) -> Stored: ...

    def matrix(self, linear: Linear) -> Stored: ...

    def float_matrix(self, linear: Linear) -> Floats | None:
        """Gives None for a matrix that is to meet rounded inputs, as integers."""

    def bias(self, linear: Linear) -> Floats: ...

    def vector(self, vector: Vector) -> Floats:
        """Gives the numbers that are used, and never their logarithms."""

    def norm_weights(self, norm: Norm) -> Floats:
        """They include the norm's offset."""

    def norm_bias(self, norm: Norm) -> Floats: ...
