"""A model's size, from its config or its graph, without its weights."""

import math
from dataclasses import dataclass, replace
from xml.etree import ElementTree

from intel_spec.errors import ModelError, summarize
from intel_spec.export.base.quantization import Quantization
from intel_spec.export.direct.checkpoint import describe_source
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.states import Paged
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import Json

# With the scales and zero points.
# A bundle keeps FP8 as bf16, which the card rounds as it loads.
_BYTES_PER_WEIGHT = {
    "int4": 0.55,
    "int8": 1.0,
    "w8a8": 1.0,
    "fp8": 2.0,
    "bf16": 2.0,
    "fp16": 2.0,
    "fp32": 4.0,
}
CACHE_BYTES = 2


@dataclass(frozen=True)
class Facts:
    """The sizes of a model, from which those of its export are estimated."""

    layers: int
    vocabulary: int
    cache_bytes_per_token: int
    stored_bytes: int
    layer_weights: int = 0  # these are counted for checkpoints only
    other_weights: int = 0
    head_weights: int = 0
    stacked_weights: int = 0  # those of experts, among the layers'

    def weight_bytes(self, quantization: Quantization) -> int:
        if not self.layer_weights:
            return self.stored_bytes
        return round(
            self.layer_bytes(quantization) + self.other_weights * _edge_bytes(quantization)
        )

    def layer_bytes(self, quantization: Quantization) -> float:
        if quantization.mean_bits:
            return self.layer_weights * quantization.mean_bits / 8
        share = 1 if quantization.ratio is None else quantization.ratio
        return self.layer_weights * (
            share * _BYTES_PER_WEIGHT[quantization.weight_format] + 1 - share
        )

    def layer_share(self, quantization: Quantization) -> float:
        """Of the bytes that one step reads, the share that lies in the layers."""
        layers = self.layer_bytes(quantization)
        return layers / (layers + self.head_weights * _edge_bytes(quantization))


def _edge_bytes(quantization: Quantization) -> float:
    """Embeddings and heads stay INT8 unless all layers are asked for."""
    size = _BYTES_PER_WEIGHT[quantization.weight_format]
    return size if quantization.all_layers else max(size, 1)


def read_facts(source: Source) -> Facts:
    if source.head:
        facts = _from_description(source.head, source.folder.config)
        return (
            replace(facts, stored_bytes=_from_graph(source).stored_bytes)
            if source.folder.is_ir
            else facts
        )
    if source.folder.is_ir:
        return _from_graph(source)
    try:
        return _from_description(describe_source(source), source.folder.config)
    except UndescribedError:
        from intel_spec.export.conversion.traced_facts import traced_facts

        return traced_facts(source)


def _from_graph(source: Source) -> Facts:
    """Published IRs of pruned models can carry the config of the unpruned one."""
    try:
        layers = ElementTree.parse(source.folder.graph).findall("layers/layer")
        data = {
            kind: [each.attrib for n in layers if n.get("type") == kind for each in n.iter("data")]
            for kind in ("Const", "ReadValue")
        }
        states = [each.get("variable_shape", "").split(",") for each in data["ReadValue"]]
        growing = [shape for shape in states if sum(not n.isdigit() for n in shape) > 1]
        elements = sum(math.prod(int(n) for n in shape if n.isdigit()) for shape in growing)
        convolutions = sum(len(shape) == 3 for shape in states if shape not in growing)
        logits = [n for n in layers if n.get("type") == "Result"][0]  # noqa: RUF015
        return Facts(
            layers=len(growing) // 2 + convolutions,
            vocabulary=int(logits.findall("input/port/dim")[-1].text or 0),
            cache_bytes_per_token=elements * CACHE_BYTES,
            stored_bytes=max(int(each["offset"]) + int(each["size"]) for each in data["Const"]),
        )
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        raise ModelError(
            f"{source.folder.graph} is missing or damaged ({summarize(error)}). "
            "Export or download the model again."
        ) from error


def _from_description(description: Description, config: Json) -> Facts:
    layer_weights = sum(
        {each.name: math.prod(each.shape) for each in description.linears()}.values()
    )
    head = 0 if description.output.is_borrowed else math.prod(description.output.shape)
    tables = sum(math.prod(each.shape) for each in description.embeddings)
    others = tables if description.output.tied_to else tables + head
    cached = sum(2 * each.heads * each.size for each in description.states if type(each) is Paged)
    is_narrow = "16" in str(config.get("dtype") or config.get("torch_dtype"))
    return Facts(
        layers=len(description.blocks),
        vocabulary=description.vocabulary,
        cache_bytes_per_token=cached * CACHE_BYTES,
        stored_bytes=(layer_weights + others) * (2 if is_narrow else 4),
        layer_weights=layer_weights,
        other_weights=others,
        head_weights=head,
        stacked_weights=sum(math.prod(each.shape) for each in description.linears() if each.stack),
    )
