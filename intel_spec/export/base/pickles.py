"""Reads the pytorch_model.bin in which many drafting heads are published."""

from collections.abc import Mapping
from pathlib import Path

import torch

from intel_spec.errors import summarize
from intel_spec.models.readers.names import usual_name
from intel_spec.models.readers.tensors import Tensor, damaged

_KINDS = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def as_tensors(held: Mapping[str, torch.Tensor]) -> dict[str, Tensor]:
    """Shares their memory, and passes over other types than the usual ones."""
    return {
        name: Tensor(kind, tuple(each.shape), each.detach().flatten().view(torch.uint8).numpy())
        for name, each in held.items()
        if (kind := _KINDS.get(each.dtype))
    }


def read_pickles(folder: Path) -> dict[str, Tensor]:
    """No code in a file is run."""
    tensors: dict[str, Tensor] = {}
    for file in sorted(folder.glob("pytorch_model*.bin")):
        try:
            held = as_tensors(torch.load(file, "cpu", weights_only=True))
            tensors |= {usual_name(name): each for name, each in held.items()}
        except Exception as error:  # unpickling fails in many ways
            raise damaged(file, summarize(error)) from error
    return tensors
