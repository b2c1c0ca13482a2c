"""Takes optimum-intel's stateful decoder apart at its attentions, and puts in others."""

from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov
import openvino.opset15 as opset

from intel_spec.decoding.runner import Floats
from intel_spec.engines.openvino.graphs import read_graph
from intel_spec.engines.openvino.output_head import find_head
from intel_spec.errors import ModelError, summarize
from intel_spec.kernels.coverage import constant_value
from intel_spec.kernels.ops import named_input
from intel_spec.models.storage.bundle import ModelFolder

# From a layer's number, a scale and its queries, with new keys and values in self-attention, to the
# result. All are [1, token, heads * size].
Attend = Callable[[int, float, Sequence[ov.Output]], ov.Output]


class Decoder:
    """One reading of the graph, which `rebuild` uses up."""

    def __init__(self, core: ov.Core, folder: ModelFolder) -> None:
        self.model = read_graph(core, folder.graph)
        self.inputs: list[ov.Node] = []
        self._folder = folder
        nodes = self.model.get_ordered_ops()
        self._attentions = [n for n in nodes if n.get_type_name() == "ScaledDotProductAttention"]
        kinds = [_source(node, 1).get_type_name() for node in self._attentions]
        if not kinds or kinds != ["Concat", "ReadValue"] * (len(kinds) // 2):
            raise self._unknown("its attentions do not keep a state")
        _, self.heads, _, self.head_size = (
            size.get_max_length() for size in self._attentions[0].get_input_partial_shape(0)
        )
        self.vocabulary = self.model.output("logits").get_partial_shape()[-1].get_length()
        self._lookups = {n.get_friendly_name(): n for n in nodes if n.get_type_name() == "Gather"}

    def add_input(self, name: str, shape: list[int], kind: ov.Type) -> ov.Output:
        self.inputs.append(named_input(name, shape, kind))
        return self.inputs[-1].output(0)

    def projector(self) -> ov.Model:
        """From the encoder's states to each layer's keys and values, as [1, head, token, size]."""
        for node in self.model.get_ops():
            if node.get_type_name() == "ReadValue" and len(node.get_output_partial_shape(0)) == 3:
                node.output(0).replace(node.input_value(0))
        outputs = [_source(n, i).input_value(0) for n in self._attentions[1::2] for i in (1, 2)]
        states = [n for n in self.model.get_parameters() if n.get_element_type().is_real()]
        return self._model(outputs, states).clone()

    def distance_biases(self) -> Floats | None:
        """T5's, as [head, distance]. The last entry serves for all beyond it."""
        if self._folder.model_type != "t5":
            return None
        table = constant_value(self._lookup("relative_attention_bias").input_value(0))
        exact = len(table) // 2
        farthest = self._folder.config.get("relative_attention_max_distance", 128)
        distances = np.arange(farthest + 1)
        ratios = np.log(np.maximum(distances, exact).astype(np.float32) / exact)
        steps = ratios / np.float32(np.log(farthest / exact)) * (len(table) - exact)
        far = exact + steps.astype(int)
        buckets = np.where(distances < exact, distances, np.minimum(far, len(table) - 1))
        return np.ascontiguousarray(table[buckets].T, np.float32)

    def rebuild(self, attend: Attend, extra_outputs: Sequence[ov.Output] = ()) -> ov.Model:
        """A graph over a row of tokens, with the inputs of the paged runner."""
        ids = next(n for n in self.model.inputs if "input_ids" in n.get_any_name())
        row = opset.unsqueeze(self.add_input("input_ids", [-1], ov.Type.i64), 0).output(0)
        for reader in ids.get_target_inputs():
            reader.replace_source_output(row)
        if self._folder.model_type == "whisper":
            positions = opset.unsqueeze(self.add_input("position_ids", [-1], ov.Type.i32), 0)
            self._lookup("embed_positions").input(1).replace_source_output(positions.output(0))
        for index, node in enumerate(self._attentions):
            tensors = [node.input_value(0)]
            if index % 2 == 0:
                tensors += [_source(node, n).input_value(1) for n in (1, 2)]
            has_scale = node.get_input_size() > 4
            scale = (
                constant_value(node.input_value(4)).item() if has_scale else self.head_size**-0.5
            )
            _merged(node).replace(attend(index // 2, scale, list(map(_unsplit, tensors))))
        head = find_head(self.model, self._folder)
        rows = self.add_input("logit_rows", [-1], ov.Type.i32)
        head.input(0).replace_source_output(opset.gather(head.input_value(0), rows, 1).output(0))
        logits = self.model.output("logits").get_node().input_value(0)
        model = self._model([logits, *extra_outputs], self.inputs)
        model.output(0).set_names({"logits"})
        return model

    def _model(self, outputs: Sequence[ov.Output], inputs: Sequence[ov.Node]) -> ov.Model:
        try:
            model = ov.Model(list(outputs), list(inputs))
            model.validate_nodes_and_infer_types()
        except RuntimeError as error:
            raise self._unknown(summarize(error)) from error
        if any(node.get_type_name() == "ReadValue" for node in model.get_ops()):
            raise self._unknown("some state is left over")
        return model

    def _lookup(self, table: str) -> ov.Node:
        for name, node in self._lookups.items():
            if table in name and node.get_output_element_type(0).is_real():
                return node
        raise self._unknown(f"it has no {table}")

    def _unknown(self, reason: str) -> ModelError:
        return ModelError(
            f"{self._folder.graph} is laid out in an unknown way ({reason}). "
            "Export the checkpoint with `intel-spec export`."
        )


def _source(node: ov.Node, index: int) -> ov.Node:
    return node.input_value(index).get_node()


def _unsplit(output: ov.Output) -> ov.Output:
    """Before it was cut into heads."""
    node = output.get_node()
    return (
        _unsplit(node.input_value(0))
        if node.get_type_name() in ("Transpose", "Reshape")
        else output
    )


def _merged(node: ov.Node) -> ov.Output:
    """After its heads are joined again."""
    if len(node.get_output_partial_shape(0)) == 3:
        return node.output(0)
    readers = (each.get_node() for each in node.output(0).get_target_inputs())
    return _merged(next(each for each in readers if each.get_type_name() != "ShapeOf"))
