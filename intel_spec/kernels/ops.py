"""Makes the extension's nodes. Their header in csrc/openvino describes the inputs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
import openvino as ov
import openvino.opset15 as opset
from numpy.typing import NDArray

from intel_spec.kernels.arithmetic import LANES, PAGE_TOKENS, Matrix
from intel_spec.kernels.library import Library

PAGED_ATTENTION = "PagedAttentionExtension"


@dataclass(frozen=True)
class AttentionShape:
    """The sizes and settings of one attention node."""

    heads: int
    kv_heads: int
    head_size: int
    window: int  # 0 for none
    scale: float
    reads_only: bool = False
    distance_biases: list[float] = field(default_factory=list)

    def page_bytes(self) -> tuple[int, int]:
        """Of the key cache and of the value cache."""
        per_element = self.kv_heads * PAGE_TOKENS * 2
        return per_element * self.head_size, per_element * -(-self.head_size // LANES) * LANES

    def views(self, keys: ov.Tensor, values: ov.Tensor) -> list[NDArray[np.float16]]:
        """Of both caches, each as [page, token, head, element]."""
        heads = self.kv_heads
        by_element = keys.data.view(np.float16).reshape(-1, heads, self.head_size, PAGE_TOKENS)
        by_token = values.data.view(np.float16).reshape(len(by_element), heads, PAGE_TOKENS, -1)
        return [by_element.transpose(0, 3, 1, 2), by_token.swapaxes(1, 2)[..., : self.head_size]]


@dataclass(frozen=True)
class Ops:
    """A maker of the extension's nodes for one instruction set."""

    library: Library
    instruction_set: str

    def linear(
        self, source: ov.Output, stack: Sequence[Matrix], panels: NDArray[np.uint8]
    ) -> ov.Node:
        numbers = [n for each in stack for n in (*self.library.numbers_of(each.format), each.rows)]
        return self._create("IntelSpecLinear", [source, _shared(panels)], {"matrices": numbers})

    def attention(self, inputs: Sequence[ov.Output], shape: AttentionShape) -> ov.Node:
        return self._create("IntelSpecAttention", inputs, asdict(shape))

    def _create(
        self, name: str, inputs: Sequence[ov.Output], attributes: dict[str, object]
    ) -> ov.Node:
        attributes = attributes | {"instruction_set": self.instruction_set}
        return self.library.nodes.create(name, list(inputs), attributes)


def named_input(name: str, shape: list[int], kind: ov.Type) -> ov.Node:
    parameter = opset.parameter(shape, kind, name=name)
    parameter.output(0).set_names({name})
    return parameter


def _shared(array: NDArray[np.generic]) -> ov.Output:
    return ov.op.Constant(array, shared_memory=True).output(0)
