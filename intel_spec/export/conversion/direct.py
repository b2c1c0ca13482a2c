"""Writes a described checkpoint as an exported model's folder."""

from collections.abc import Sequence
from pathlib import Path

import openvino as ov

from intel_spec.export.base.quantization import FLOAT_FORMATS, Quantization
from intel_spec.export.conversion.compress import save_compressed
from intel_spec.export.conversion.text_files import convert_tokenizer, copy_text_files
from intel_spec.export.direct.checkpoint import DirectCheckpoint
from intel_spec.export.direct.vision import build_vision
from intel_spec.export.rounding.graph import Guide
from intel_spec.export.rounding.inputs import Inputs
from intel_spec.export.rounding.mix import harms_of
from intel_spec.export.rounding.probe import probe
from intel_spec.models.families import scheme_of
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.families.vision import describe_vision
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.ops import LackingError
from intel_spec.models.readers.tensors import Tensor
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import GRAPH
from intel_spec.models.storage.contents import copy_files
from intel_spec.progress import say


def write_direct(
    checkpoint: DirectCheckpoint,
    source: Source,
    folder: Path,
    quantization: Quantization,
    calibration: Sequence[list[int]],
) -> None:
    is_quantized = source.folder.is_quantized_gguf or scheme_of(source.folder.config)
    if is_quantized and not source.head and quantization.weight_format not in FLOAT_FORMATS:
        say(f"  {source.name} is rounded a second time. Its original would do better.")
    with checkpoint.mapped_tensors(widens=quantization.weight_format in FLOAT_FORMATS) as tensors:
        probes = quantization.weight_format == "int4" and not (calibration or source.head)
        description = checkpoint.description
        inputs = _probe(description, tensors, source) if probes else {}
        guide = Guide(description.output.name, harms_of(description), inputs)
        _save(checkpoint.graph_over(tensors), folder / GRAPH, quantization, calibration, guide)
    del tensors
    if source.head:
        checkpoint.write_config(source, folder)
        return
    if checkpoint.vision:
        # An encoder is bound by arithmetic, so INT4 would only cost it accuracy.
        is_float = quantization.weight_format in FLOAT_FORMATS
        for name, graph in build_vision(*checkpoint.vision).items():
            _save(graph, folder / name, quantization if is_float else Quantization("int8"), ())
    elif source.folder.config.get("vision_config"):
        say(f"  {source.name} will read text only, since {_blindness(source, description)}.")
    if description.pairing:
        checkpoint.write_config(source, folder)
    else:
        copy_files(["config.json"], source.folder.path, folder)
    copy_text_files(source, folder)
    convert_tokenizer(source, folder)


def _probe(
    description: Description, tensors: dict[str, Tensor], source: Source
) -> dict[str, Inputs]:
    first = source.folder.text_config.get("bos_token_id")
    is_token = isinstance(first, int) and 0 <= first < description.vocabulary
    try:
        return probe(description, tensors, first if is_token else None)
    except LackingError as lack:
        say(f"  It is rounded by its weights alone, since the probe of its inputs lacks {lack}.")
        return {}


def _save(
    model: ov.Model,
    file: Path,
    quantization: Quantization,
    calibration: Sequence[list[int]],
    guide: Guide | None = None,
) -> None:
    if quantization.weight_format in FLOAT_FORMATS:
        ov.save_model(model, file, compress_to_fp16=quantization.weight_format == "fp16")
    else:
        save_compressed(model, file, quantization, calibration, guide)


def _blindness(source: Source, description: Description) -> str:
    if description.pairing:
        return "PIPO folds only tokens"
    try:
        describe_vision(source.folder.config)
    except UndescribedError as reason:
        return str(reason)
    return "its vision encoder has no weights"
