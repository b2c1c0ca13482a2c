"""The lines that only a Gaudi runs."""

import importlib
import os
from pathlib import Path
from typing import Any

import torch

from intel_spec.errors import UsageError

COMPILE_BACKEND = "hpu_backend"


def torch_device() -> torch.device:
    return torch.device("hpu")


def is_lazy() -> bool:
    return os.environ.get("PT_HPU_LAZY_MODE") == "1"


def as_hpu_graphs(step: torch.nn.Module) -> Any:
    """One graph for each shape. They live in memory only."""
    return importlib.import_module("habana_frameworks.torch.hpu").wrap_in_hpu_graph(step)


def recipe_cache() -> Path | None:
    folder = os.environ.get("PT_HPU_RECIPE_CACHE_CONFIG", "").split(",")[0]
    return Path(folder) if folder else None


def refuse_patched(model: torch.nn.Module) -> None:
    """optimum-habana's classes keep caches of their own, which cannot check a draft."""
    for module in model.modules():
        if any(
            "optimum.habana" in each.__module__ for each in (type(module), type(module).forward)
        ):
            raise UsageError(
                "optimum-habana has patched transformers in this process. Load intel-spec models "
                "in a process that does not call adapt_transformers_to_gaudi()."
            )
