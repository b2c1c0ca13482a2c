"""A value of a graph, in whichever shape its last operation has left it.

The plugins fuse only exact patterns, so nothing is reshaped until an operation needs that.
"""

import functools
from dataclasses import dataclass, field
from typing import Literal, assert_never

import openvino as ov
import openvino.opset13 as opset

from intel_spec.export.direct.context import shape_from, size_of

# flat: [batch, token, width]. split: [batch, token, head, element]. heads: [batch, head, token,
# element]. channels: [batch, width, token]. rows: [anything, element], with all else joined.
Form = Literal["flat", "split", "heads", "channels", "rows"]


@dataclass(eq=False)
class Value:
    """A node, with what is needed to give it another shape."""

    node: ov.Node
    width: int  # of a token
    form: Form = "flat"
    size: int = 0  # of its last axis, in the forms that have one for elements
    origin: ov.Node | None = None  # has the batch that rows have lost
    _forms: dict[tuple[Form, int], "Value"] = field(default_factory=dict)

    def with_node(self, node: ov.Node) -> "Value":
        return Value(node, self.width, self.form, self.size, self.origin)

    def like(self, other: "Value") -> ov.Node:
        return self.shaped(other.form, other.size).node

    @functools.cached_property
    def flat(self) -> ov.Node:
        if self.form == "flat":
            return self.node
        if self.form == "channels":
            return opset.transpose(self.node, [0, 2, 1])
        if self.form == "rows":
            shape = shape_from(size_of(self.origin, 0), -1, self.width)
            return opset.reshape(self.node, shape, False)
        return opset.reshape(self.shaped("split", self.size).node, [0, 0, self.width], True)

    def shaped(self, form: Form, size: int = 0) -> "Value":
        if (form, size) == (self.form, self.size):
            return self
        if (form, size) not in self._forms:
            origin = self.flat if form == "rows" and self.form == "flat" else self.origin
            self._forms[form, size] = Value(self._node(form, size), self.width, form, size, origin)
        return self._forms[form, size]

    def _node(self, form: Form, size: int) -> ov.Node:
        match form:
            case "flat":
                return self.flat
            case "channels":
                return opset.transpose(self.flat, [0, 2, 1])
            case "heads":
                return opset.transpose(self.shaped("split", size).node, [0, 2, 1, 3])
            case "split" if (self.form, self.size) == ("heads", size):
                return opset.transpose(self.node, [0, 2, 1, 3])
            case "split":
                return opset.reshape(self.flat, [0, 0, self.width // size, size], True)
            case "rows":
                return opset.reshape(self.flat, [-1, size], False)
            case _:
                assert_never(form)
