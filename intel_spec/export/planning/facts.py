"""A model's size, from its config or its graph, without its weights."""

import math
from dataclasses import dataclass
from xml.etree import ElementTree

import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers import __version__ as transformers_version

from intel_spec.backends.torch.checkpoints import auto_class, cached_values_per_token
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.export.planning.quantization import Quantization
from intel_spec.models.sources import Source

# With the scales and zero points.
_BYTES_PER_WEIGHT = {"int4": 0.55, "int8": 1.0, "w8a8": 1.0, "bf16": 2.0, "fp16": 2.0, "fp32": 4.0}
_CACHE_BYTES = 2


@dataclass(frozen=True)
class Facts:
    layers: int
    vocabulary: int
    cache_bytes_per_token: int
    stored_bytes: int
    layer_weights: int = 0  # these three are counted for checkpoints only
    other_weights: int = 0
    head_weights: int = 0

    def weight_bytes(self, quantization: Quantization) -> int:
        if not self.layer_weights:
            return self.stored_bytes
        return round(
            self.layer_bytes(quantization) + self.other_weights * _edge_bytes(quantization)
        )

    def layer_bytes(self, quantization: Quantization) -> float:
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
    return _from_graph(source) if source.folder.is_ir else _from_config(source)


def _from_graph(source: Source) -> Facts:
    """Published IRs of pruned models can carry the config of the unpruned one."""
    try:
        layers = ElementTree.parse(source.folder.graph).findall("layers/layer")
        data = {
            kind: [each.attrib for n in layers if n.get("type") == kind for each in n.iter("data")]
            for kind in ("Const", "ReadValue")
        }
        states = [each.get("variable_shape", "").split(",") for each in data["ReadValue"]]
        elements = sum(math.prod(int(n) for n in shape if n.isdigit()) for shape in states)
        logits = [n for n in layers if n.get("type") == "Result"][0]  # noqa: RUF015
        return Facts(
            layers=len(states) // 2,
            vocabulary=int(logits.findall("input/port/dim")[-1].text or 0),
            cache_bytes_per_token=elements * _CACHE_BYTES,
            stored_bytes=max(int(each["offset"]) + int(each["size"]) for each in data["Const"]),
        )
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        raise ModelError(
            f"{source.folder.graph} is missing or damaged ({summarize(error)}). "
            "Export or download the model again."
        ) from error


def _from_config(source: Source) -> Facts:
    check_known(source)
    try:
        config = AutoConfig.from_pretrained(source.folder.path, trust_remote_code=source.trusted)
        with torch.device("meta"):
            model = auto_class(source.folder).from_config(config, trust_remote_code=source.trusted)
    except Exception as error:  # a config's own validation raises anything
        raise ModelError(
            f"{source.name} is not a causal language model that transformers can build "
            f"({summarize(error)}). Name a text-generation model."
        ) from error
    config = config if source.folder.is_encoder_decoder else config.get_text_config()
    embeddings = model.get_input_embeddings().weight
    edges = {embeddings, model.get_output_embeddings().weight}
    other = sum(weight.numel() for weight in edges)
    return Facts(
        layers=config.num_hidden_layers,
        vocabulary=len(embeddings),
        cache_bytes_per_token=cached_values_per_token(config) * _CACHE_BYTES,
        stored_bytes=model.num_parameters() * embeddings.element_size(),
        layer_weights=model.num_parameters() - other,
        other_weights=other,
        head_weights=embeddings.numel(),
    )


def check_known(source: Source) -> None:
    config = source.folder.config
    if source.folder.model_type in CONFIG_MAPPING:
        return
    if "auto_map" not in config:
        raise ModelError(
            f"transformers {transformers_version} does not know the architecture "
            f"{source.folder.model_type!r} of {source.name}, which was saved by version "
            f"{config.get('transformers_version', 'unknown')}. Use a ready OpenVINO export of it."
        )
    if not source.trusted:
        raise UsageError(
            f"{source.name} needs to run its own code. Read it, then add --trust-remote-code."
        )
