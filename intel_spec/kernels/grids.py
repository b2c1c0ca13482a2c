"""The grids of the IQ types, whose vectors of weights a file names by their indices."""

import functools

import numpy as np
from numpy.typing import NDArray

from intel_spec.kernels.weight_types import WeightType

_LOOKED_UP = WeightType.IQ2_XXS, WeightType.IQ2_XS, WeightType.IQ3_XXS, WeightType.IQ3_S
_NIBBLE_PLACES = np.array([0, 8, 4, 12])


@functools.cache
def grid_codes(kind: WeightType) -> NDArray[np.uint8]:
    """Gives [entry, element], with each level as its rank among the grid's levels."""
    import gguf.quants

    source = getattr(gguf.quants, kind.name)
    source.init_grid()
    return np.asarray(np.searchsorted(source.grid_map, source.grid[0, 0]), np.uint8)


@functools.cache
def packed_grid(kind: WeightType) -> NDArray[np.uint16]:
    """Gives it as codings.hpp describes, with a spare entry. Other types have an empty one."""
    if kind not in _LOOKED_UP:
        return np.zeros(0, np.uint16)
    codes = grid_codes(kind).astype(np.int64)
    nibbles = codes if codes.shape[1] == 4 else codes[:, :4] | codes[:, 4:] << 2
    return np.append((nibbles << _NIBBLE_PLACES).sum(axis=1), 0).astype(np.uint16)
