"""A transformers checkpoint in torch, for the static runner and for the exporter."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from intel_spec.errors import ModelError, summarize

_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


def dtype_of(weight_format: str) -> torch.dtype:
    """INT4 starts as bf16, since torchao packs it on the device."""
    return _DTYPES.get(weight_format, torch.bfloat16)


def read_checkpoint(
    path: Path, name: str, dtype: torch.dtype | str, trusted: bool
) -> PreTrainedModel:
    try:
        # transformers 4.55 knows only the older name for the dtype.
        model = AutoModelForCausalLM.from_pretrained(
            path, torch_dtype=dtype, trust_remote_code=trusted
        )
    except Exception as error:  # whatever torch, safetensors or a quantizer raises
        raise ModelError(
            f"transformers cannot load {name}: {summarize(error)}. "
            "Check that the checkpoint is whole."
        ) from error
    return model.eval()


def cached_values_per_token(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * config.num_hidden_layers * kv_heads * head_size)
