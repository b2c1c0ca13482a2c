"""Makes the extension's nodes. Their headers in csrc/extension describe the inputs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from intel_spec.kernels.library import LANES, PAGE_TOKENS, Library
from intel_spec.kernels.weights import Matrix


@dataclass(frozen=True)
class AttentionShape:
    kv_heads: int
    head_size: int
    window: int  # 0 for none
    scale: float

    def page_bytes(self) -> tuple[int, int]:
        """Of the key cache and of the value cache."""
        per_element = self.kv_heads * PAGE_TOKENS * 2
        return per_element * self.head_size, per_element * -(-self.head_size // LANES) * LANES


@dataclass(frozen=True)
class Ops:
    library: Library
    instruction_set: str

    def linear(
        self, source: ov.Output, stack: Sequence[Matrix], panels: NDArray[np.uint8]
    ) -> ov.Node:
        attributes = stack[0].format._asdict() | {"rows": [matrix.rows for matrix in stack]}
        weights = ov.op.Constant(panels, shared_memory=True)
        return self._create("IntelSpecLinear", [source, weights.output(0)], attributes)

    def attention(self, inputs: Sequence[ov.Output], shape: AttentionShape) -> ov.Node:
        return self._create("IntelSpecAttention", inputs, asdict(shape))

    def _create(
        self, name: str, inputs: Sequence[ov.Output], attributes: dict[str, object]
    ) -> ov.Node:
        attributes = attributes | {"instruction_set": self.instruction_set}
        return self.library.nodes.create(name, list(inputs), attributes)
