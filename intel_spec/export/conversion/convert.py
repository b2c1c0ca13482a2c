"""A checkpoint to a float OpenVINO IR through optimum-intel, or to safetensors."""

import gc
import shutil
from pathlib import Path

import torch

from intel_spec.engines.torch.checkpoints import (
    dtype_of,
    ignoring_generation_config,
    quantized_reason,
)
from intel_spec.errors import ModelError, summarize
from intel_spec.export.conversion.checkpoint import save_checkpoint
from intel_spec.export.conversion.text_files import convert_tokenizer, copy_text_files, export_task
from intel_spec.models.sources import Source
from intel_spec.training.inference import load_checkpoint


def convert(source: Source, output: Path, weight_format: str) -> None:
    """For the integer formats, the weights keep the checkpoint's precision."""
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    # With no config at all, optimum-intel compresses large models on its own.
    config = OVConfig(dtype=weight_format if weight_format in ("fp16", "fp32") else "auto")
    try:
        main_export(
            str(source.folder.path),
            output,
            task=export_task(source),
            library_name="transformers",
            ov_config=config,
            model_loading_kwargs=ignoring_generation_config(source.folder.path),
            trust_remote_code=source.trusted,
        )
    except Exception as error:  # whatever torch, safetensors or the tracer raises
        raise ModelError(_explain(source, error)) from error
    gc.collect()
    copy_text_files(source, output)
    convert_tokenizer(source, output)


def save_safetensors(source: Source, output: Path, weight_format: str) -> None:
    if source.folder.is_prequantized:  # only the device's own libraries can load it
        for file in source.folder.path.iterdir():
            if file.is_file() and file.suffix != ".bin":
                shutil.copyfile(file, output / file.name)
        copy_text_files(source, output)
        return
    save_checkpoint(load_checkpoint(source).to(dtype_of(weight_format)), source, output)


def _explain(source: Source, error: Exception) -> str:
    if not hasattr(torch.jit, "trace"):
        return (
            f"OpenVINO needs torch.jit.trace to convert {source.name}, and torch "
            f"{torch.__version__} lacks it. Run `pip install 'torch<2.16'`, or use a ready IR."
        )
    if source.folder.is_prequantized:
        return quantized_reason(source.folder, source.name, error)
    return (
        f"optimum-intel cannot convert {source.name}: {summarize(error)}. "
        "Check that it is a whole checkpoint of a model that optimum-intel supports."
    )
