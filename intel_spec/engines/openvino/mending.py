"""Puts into a graph what its model's config or its device asks for, and an IR does not hold."""

from collections import defaultdict

import numpy as np
import openvino as ov
import openvino.opset15 as opset

from intel_spec.errors import ModelError
from intel_spec.kernels.ops import named_input
from intel_spec.models.families import describe_or_none
from intel_spec.models.layers.attention import Rope
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.models.storage.positions import mended_yarn_scale

FREQUENCIES = "rope_frequencies"


def cap_scores(model: ov.Model, folder: ModelFolder) -> None:
    """OpenVINO's attention has no cap, so this spells it out. Such a graph cannot be paged."""
    if not (cap := np.float32(folder.score_cap)):
        return
    for node in _nodes(model, "ScaledDotProductAttention"):
        if node.get_input_size() != 5 or node.get_attributes()["causal"]:
            raise ModelError(
                f"The graph in {folder.path} lacks its model's cap on the attention scores, and "
                "has no place for it. Export the checkpoint with `intel-spec export`."
            )
        queries, keys, values, mask, scale = node.input_values()
        scores = opset.multiply(opset.matmul(queries, keys, False, True), opset.divide(scale, cap))
        scores = opset.multiply(opset.tanh(scores), cap)
        if mask.get_element_type() == ov.Type.boolean:
            scores = opset.select(mask, scores, np.float32(np.finfo(np.float16).min))
        else:
            scores = opset.add(scores, mask)
        mixed = opset.matmul(opset.softmax(scores, -1), values, False, False)
        node.output(0).replace(mixed.output(0))


def scale_waves(model: ov.Model, folder: ModelFolder) -> None:
    """optimum-intel traces the scale that transformers gives YaRN's cosines and sines."""
    for wave in _nodes(model, "Cos", "Sin"):
        for reader in wave.output(0).get_target_inputs():
            if (product := reader.get_node()).get_type_name() != "Multiply":
                continue
            port = product.input(1 - reader.get_index())
            if (scale := _number(port.get_source_output().get_node())) is None:
                continue
            if (mended := mended_yarn_scale(folder.text_config, scale)) != scale:
                port.replace_source_output(opset.constant(np.float32(mended)).output(0))


def accept_frequencies(model: ov.Model, folder: ModelFolder) -> Rope | None:
    """Lets each pass bring the short or the long frequencies of LongRoPE, if the graph allows."""
    description = describe_or_none(folder.config) if folder.short_context else None
    ropes = description.parts(Rope) if description else []
    angles = [each for each in _nodes(model, "MatMul") if "rotary_emb" in each.get_friendly_name()]
    if len(ropes) != 1 or len(angles) != 1:
        return None
    frequencies = named_input(FREQUENCIES, [1, len(ropes[0].frequencies), 1], ov.Type.f32)
    angles[0].input(0).replace_source_output(frequencies.output(0))
    model.add_parameters([frequencies])
    return ropes[0]


def tabulate_waves(model: ov.Model, length: int) -> None:
    """Looks RoPE's cosines and sines up, in a graph that makes them of its positions alone.

    The NPU computes in f16, which at position 2,000 holds an angle only to half a radian.
    """
    positions = model.input("position_ids").get_node()
    waves = [each for each in _nodes(model, "Cos", "Sin") if _parameters(each) == {positions}]
    if not waves:
        return
    alone = ov.Model([opset.result(each) for each in waves], [positions]).clone()
    compiled = ov.Core().compile_model(alone, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for wave, table in zip(waves, compiled(np.arange(length)[None]).values(), strict=True):
        wave.output(0).replace(opset.gather(table[0], positions, 0).output(0))


def _parameters(node: ov.Node) -> set[ov.Node]:
    if node.get_type_name() == "Parameter":
        return {node}
    return {found for each in node.input_values() for found in _parameters(each.get_node())}


def part_unlike_groups(model: ov.Model) -> None:
    """The GPU plugin joins the products of one input, and fails if their groups differ in size.

    So each further size reads the input through a clamp, which changes no number that f16 holds.
    """
    readers = defaultdict[ov.Output, dict[int, list[ov.Node]]](lambda: defaultdict(list))
    for product in _nodes(model, "MatMul"):
        if groups := _groups(product.input_value(1).get_node()):
            readers[product.input_value(0)][groups].append(product)
    for source, alike in readers.items():
        for number, products in enumerate(list(alike.values())[1:]):
            limit = 65504.0 - 32 * number  # equal clamps would be merged again
            own = opset.clamp(source, -limit, limit).output(0)
            for product in products:
                product.input(0).replace_source_output(own)


def _groups(weights: ov.Node) -> int | None:
    """Gives the number of scales in each row of a 4-bit matrix."""
    while weights.get_input_size():
        weights = weights.input_value(0).get_node()
    if weights.get_element_type().bitwidth != 4:
        return None
    return int(weights.shape[1]) if len(weights.shape) == 3 else 1


def _nodes(model: ov.Model, *kinds: str) -> list[ov.Node]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() in kinds]


def _number(node: ov.Node) -> float | None:
    if node.get_type_name() == "Convert":
        node = node.input_value(0).get_node()
    if node.get_type_name() != "Constant" or (values := node.get_data(dtype=np.float32)).size != 1:
        return None
    return float(values.item())
