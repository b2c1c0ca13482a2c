"""A transformers checkpoint in torch, for the static runner and for the exporter."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    GenerationConfig,
    PreTrainedModel,
)

from intel_spec.errors import ModelError, summarize
from intel_spec.models.readers.safetensors import check_tensor_names
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.models.storage.positions import mended_yarn_scale

_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
_AUTO_CLASSES = {"whisper": AutoModelForSpeechSeq2Seq, "t5": AutoModelForSeq2SeqLM}


def dtype_of(weight_format: str) -> torch.dtype:
    """INT4 and FP8 start as bf16, since they are packed as they go to the device."""
    return _DTYPES.get(weight_format, torch.bfloat16)


def auto_class(folder: ModelFolder) -> Any:
    return _AUTO_CLASSES.get(folder.model_type, AutoModelForCausalLM)


def ignoring_generation_config(path: Path) -> dict[str, Any]:
    """Arguments that keep transformers from judging a file that is read elsewhere."""
    has_file = (path / "generation_config.json").exists()
    return {"generation_config": GenerationConfig()} if has_file else {}


def read_checkpoint(
    path: Path, name: str, dtype: torch.dtype | str, trusted: bool
) -> PreTrainedModel:
    """Refuses a checkpoint that transformers would complete with random weights."""
    folder = ModelFolder(path)
    loader = auto_class(folder)
    try:
        model, found = loader.from_pretrained(
            path,
            torch_dtype=dtype,  # transformers 4.55 knows only this older name
            trust_remote_code=trusted,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # or its error would not name them
            **ignoring_generation_config(path),
        )
    except Exception as error:  # whatever torch, safetensors or a quantizer raises
        if folder.is_prequantized:
            raise ModelError(quantized_reason(folder, name, error)) from error
        raise ModelError(
            f"transformers cannot load {name}: {summarize(error)}. "
            "Check that the checkpoint is whole."
        ) from error
    # transformers 5 gives each with its two shapes.
    misshapen = [each if isinstance(each, str) else each[0] for each in found["mismatched_keys"]]
    check_tensor_names(name, list(found["missing_keys"]), misshapen)
    return mended(model.eval(), folder)


def mended(model: Any, folder: ModelFolder) -> PreTrainedModel:
    """Gives the model what its config asks for, and transformers leaves out by default."""
    if folder.score_cap:
        model.set_attn_implementation("eager")
    for module in model.modules():
        if isinstance(scale := getattr(module, "attention_scaling", None), float):
            module.attention_scaling = mended_yarn_scale(folder.text_config, scale)
    return model


def quantized_reason(folder: ModelFolder, name: str, error: Exception) -> str:
    config = folder.config["quantization_config"]
    method = config.get("quant_method") if isinstance(config, dict) else None
    return (
        f"{name} is already quantized{f' by {str(method).upper()}' if method else ''}, and the "
        "libraries here cannot unpack it. Name the original checkpoint, which --weight-format int4 "
        "quantizes, or a ready OpenVINO export."
    ) + (f" transformers says: {summarize(error)}." if "GPU" not in str(error) else "")


def cached_values_per_token(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * config.num_hidden_layers * kv_heads * head_size)
