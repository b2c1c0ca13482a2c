"""A checkpoint to a float OpenVINO IR through optimum-intel, or to safetensors."""

import gc
import re
import shutil
from pathlib import Path

import torch

from intel_spec.backends.checkpoints import dtype_of
from intel_spec.bundle import ENCODER_DECODERS
from intel_spec.errors import ModelError, summarize
from intel_spec.export.checkpoint import load_checkpoint, save_checkpoint
from intel_spec.export.sources import Source

_VERSION_LIMIT = re.compile(r"(Minimum|Maximum) required is (\S+), got: (\S+)")


def convert(source: Source, output: Path, weight_format: str) -> None:
    """For the integer formats, the weights keep the checkpoint's precision."""
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    # With no config at all, optimum-intel compresses large models on its own.
    config = OVConfig(dtype=weight_format if weight_format in ("fp16", "fp32") else "auto")
    task = ENCODER_DECODERS.get(source.folder.model_type, "text-generation")
    try:
        main_export(
            str(source.folder.path),
            output,
            task=f"{task}-with-past",
            library_name="transformers",
            ov_config=config,
            convert_tokenizer=True,
            trust_remote_code=source.trusted,
        )
    except Exception as error:  # whatever torch, safetensors or the tracer raises
        raise ModelError(_explain(source, error)) from error
    gc.collect()


def save_safetensors(source: Source, output: Path, weight_format: str) -> None:
    if source.folder.is_prequantized:  # only the device's own libraries can load it
        for file in source.folder.path.iterdir():
            if file.is_file() and file.suffix != ".bin":
                shutil.copyfile(file, output / file.name)
        return
    save_checkpoint(load_checkpoint(source).to(dtype_of(weight_format)), source, output)


def _explain(source: Source, error: Exception) -> str:
    if not hasattr(torch.jit, "trace"):
        return (
            f"OpenVINO needs torch.jit.trace to convert {source.name}, and torch "
            f"{torch.__version__} lacks it. Run `pip install 'torch<2.15'`, or use a ready IR."
        )
    if limit := _VERSION_LIMIT.search(str(error)):
        bound, version, installed = limit.groups()
        return (
            f"optimum-intel exports {source.folder.model_type} models only with transformers "
            f"{version} or {'later' if bound == 'Minimum' else 'earlier'}, and {installed} is "
            f"installed. Run `pip install 'transformers=={version}'`, or use a ready IR."
        )
    return (
        f"optimum-intel cannot convert {source.name}: {summarize(error)}. "
        "Check that it is a whole checkpoint of a model that optimum-intel supports."
    )
