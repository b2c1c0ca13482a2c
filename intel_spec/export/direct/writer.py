"""Writes a described checkpoint as an exported model's folder."""

import logging
from collections.abc import Sequence
from pathlib import Path

import openvino as ov

from intel_spec.export.conversion.compress import save_compressed
from intel_spec.export.conversion.text_files import convert_tokenizer, copy_text_files
from intel_spec.export.direct.checkpoint import DirectCheckpoint
from intel_spec.export.planning.quantization import FLOAT_FORMATS, Quantization
from intel_spec.models.bundle import GRAPH
from intel_spec.models.contents import copy_files
from intel_spec.models.sources import Source

logger = logging.getLogger(__name__)


def write_direct(
    checkpoint: DirectCheckpoint,
    source: Source,
    folder: Path,
    quantization: Quantization,
    calibration: Sequence[list[int]],
) -> None:
    if any(block.mixer.cap for block in checkpoint.description.blocks):
        logger.warning(
            "%s caps its attention scores. Our executor does that, and OpenVINO's own attention "
            "cannot, so its text may differ on other kernels and devices.",
            source.name,
        )
    is_float = quantization.weight_format in FLOAT_FORMATS
    with checkpoint.as_graph(widens=is_float) as model:
        if is_float:
            halves = quantization.weight_format == "fp16"
            ov.save_model(model, folder / GRAPH, compress_to_fp16=halves)
        else:
            save_compressed(model, folder / GRAPH, quantization, calibration)
    del model
    copy_files(["config.json"], source.folder.path, folder)
    copy_text_files(source, folder)
    convert_tokenizer(source, folder)
