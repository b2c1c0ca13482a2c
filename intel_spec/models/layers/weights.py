"""The layers that are one tensor of a checkpoint, or two."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Linear:
    """Multiplies by a checkpoint's matrix, or by some rows of one that holds several."""

    name: str  # of its module, as in model.layers.0.self_attn.q_proj
    inputs: int
    rows: int
    has_bias: bool = False
    part: range | tuple[int, ...] | None = None  # the rows that it takes, if not all
    tied_to: str | None = None  # the module whose matrix it shares
    stack: tuple[int, ...] = ()  # the number of experts or heads, if each has such a matrix
    keeps_floats: bool = False  # as one does that is small and makes choices, such as a router
    is_borrowed: bool = False  # by a drafting head, from its target

    @property
    def taken(self) -> range | tuple[int, ...]:
        return self.part or range(self.rows)

    @property
    def outputs(self) -> int:
        return len(self.taken)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stack, self.rows, self.inputs


@dataclass(frozen=True)
class Vector:
    """Any other few numbers of a checkpoint."""

    name: str  # of its tensor
    shape: tuple[int, ...]
    is_logarithm: bool = False  # of what is used
    fill: float | None = None  # its every number, if no file holds it


@dataclass(frozen=True)
class Norm:
    """Scales each run of `size` elements to a root mean square of 1, and then weighs them."""

    name: str
    size: int
    epsilon: float
    offset: float = 0.0  # that is added to the checkpoint's weights
    is_centred: bool = False  # as a LayerNorm is, which also has a bias
    has_weights: bool = True
    groups: int = 1  # that many runs in a row have weights of their own

    @property
    def width(self) -> int:
        return self.groups * self.size
