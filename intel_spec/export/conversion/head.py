"""Saves a drafting head for the torch backend, under the names that its description uses."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from intel_spec.engines.torch.checkpoints import dtype_of
from intel_spec.engines.torch.heads.ops import lacked_by_torch
from intel_spec.errors import UsageError
from intel_spec.export.direct.checkpoint import DirectCheckpoint
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import HEAD_WEIGHTS


def check_computable(head: DraftHead, name: str) -> None:
    if lack := lacked_by_torch(head):
        raise UsageError(
            f"The head {name} has {lack}, which the torch backend lacks. "
            "Run it with OpenVINO, or use another draft."
        )


def save_head(
    checkpoint: DirectCheckpoint, source: Source, folder: Path, weight_format: str
) -> None:
    tensors = {
        name: torch.from_numpy(each.floats()).to(dtype_of(weight_format))
        for name, each in checkpoint.tensors.items()
    }
    save_file(tensors, folder / HEAD_WEIGHTS, {"format": "pt"})
    checkpoint.write_config(source, folder)
