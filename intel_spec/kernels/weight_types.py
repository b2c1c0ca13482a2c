"""The types in which the kernels hold weights. csrc/arithmetic/layout.hpp has the same rows."""

import enum


class WeightType(enum.Enum):
    """A way to hold weights in groups, each of which has a scale and a zero point or an offset.

    A weight stands for (integer - zero point) * scale, with float16 scales. In a type with offsets
    it stands for integer * scale - offset, both of which are float32. In a type with a codebook,
    its bits are the place of its integer there.
    """

    INT8 = 8, False
    INT4 = 4, False
    OFFSET_INT8 = 8, True
    OFFSET_INT4 = 4, True
    MXFP4 = 4, False, (12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0)

    def __init__(self, bits: int, has_offsets: bool, codebook: tuple[int, ...] = ()) -> None:
        self.bits, self.has_offsets, self.codebook = bits, has_offsets, codebook
