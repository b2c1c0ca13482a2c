"""The types in which the kernels hold weights, by the names that csrc/arithmetic gives them."""

import enum


class WeightType(enum.Enum):
    """A way to hold weights in groups. Each has a name, and takes about this many bits for one.

    An integer stands for (integer - zero point) * scale, with float16 scales, or in a type with
    offsets for integer * scale - offset, both of which are float32. A float is multiplied by the
    float32 scale of its group. The other types are GGUF's, and codings.hpp describes them.
    """

    INT8 = "INT8", 8
    INT4 = "INT4", 4
    OFFSET_INT8 = "OFFSET_INT8", 8
    OFFSET_INT4 = "OFFSET_INT4", 4

    F32 = "F32", 32
    F16 = "F16", 16
    BF16 = "BF16", 16
    FP8 = "FP8", 8

    Q1_0 = "Q1_0", 1
    Q2_0 = "Q2_0", 2
    TQ1_0 = "TQ1_0", 2
    TQ2_0 = "TQ2_0", 2
    Q4_0 = "Q4_0", 4
    Q5_0 = "Q5_0", 5
    Q4_1 = "Q4_1", 4
    Q5_1 = "Q5_1", 5
    Q2_K = "Q2_K", 2
    Q3_K = "Q3_K", 3
    Q4_K = "Q4_K", 4
    Q5_K = "Q5_K", 5
    Q6_K = "Q6_K", 6
    IQ1_S = "IQ1_S", 2
    IQ1_M = "IQ1_M", 2
    IQ2_XXS = "IQ2_XXS", 2
    IQ2_XS = "IQ2_XS", 2
    IQ2_S = "IQ2_S", 3
    IQ3_XXS = "IQ3_XXS", 3
    IQ3_S = "IQ3_S", 3
    IQ4_NL = "IQ4_NL", 4
    IQ4_XS = "IQ4_XS", 4
    MXFP4 = "MXFP4", 4
    NVFP4 = "NVFP4", 4

    def __init__(self, _: str, bits: int) -> None:
        self.bits, self.has_offsets = bits, self.name.startswith("OFFSET")
