"""The lines that only a Gaudi runs."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from intel_spec.errors import UsageError

COMPILE_BACKEND = "hpu_backend"
_FUSED_ATTENTION = "intel_spec_gaudi"


def torch_device() -> torch.device:
    return torch.device("hpu")


def is_lazy() -> bool:
    return os.environ.get("PT_HPU_LAZY_MODE") == "1"


def as_hpu_graphs(step: torch.nn.Module) -> Any:
    """One graph for each shape. They live in memory only."""
    return importlib.import_module("habana_frameworks.torch.hpu").wrap_in_hpu_graph(step)


def take_card(rank: int, count: int) -> None:
    """Binds the process to one of the visible cards, and makes HCCL known to torch."""
    hccl = importlib.import_module("habana_frameworks.torch.distributed.hccl")
    hccl.initialize_distributed_hpu(world_size=count, rank=rank, local_rank=rank)


def add_up_lazily(values: Tensor) -> Tensor:
    """Sums over the ranks. Ending the step first avoids a known fault of the bridge."""
    importlib.import_module("habana_frameworks.torch.core").mark_step()
    torch.distributed.all_reduce(values)
    return values


def fused_attention() -> Callable[..., Tensor]:
    """Gives FusedSDPA, which takes grouped heads as they are. torch's own makes every score."""
    kernel = importlib.import_module("habana_frameworks.torch.hpex.kernels").FusedSDPA

    def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: Any) -> Any:
        # No dropout, not causal, the usual softmax, and no scores kept.
        return kernel.apply(queries, keys, values, mask, 0.0, False, scale, "None", True)

    return attend


def use_fused_attention(model: Any) -> None:
    """A model that needs more than torch's attention can do, such as sinks, keeps its own."""
    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(_FUSED_ATTENTION, _for_transformers(fused_attention()))
        model.config._attn_implementation = _FUSED_ATTENTION


def _for_transformers(attend: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, None]]:
    def forward(
        _: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor, **others: Any
    ) -> tuple[Tensor, None]:
        mixed = attend(queries, keys, values, attention_mask, others.get("scaling"))
        return mixed.transpose(1, 2).contiguous(), None

    return forward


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
