"""Where and how the user asked a model to run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from intel_spec.backends.profiles import KINDS, OPENVINO, TORCH
from intel_spec.errors import UsageError

KERNELS = ("auto", "native", "stock")
_TORCH_KEYS = ("compile", "ipex")


@dataclass(frozen=True)
class Placement:
    device: str = "auto"
    backend: str | None = None
    kernels: str = "auto"
    ov_config: Mapping[str, Any] = field(default_factory=dict)
    torch_config: Mapping[str, Any] = field(default_factory=dict)
    threads: int | None = None
    numa_node: int | None = None
    max_context: int | None = None
    max_batch: int | None = None
    cache_size: float | None = None  # gigabytes, for the target and the draft together
    prefix_cache: bool = True
    weight_format: str | None = None  # for a checkpoint on the torch backend
    trust_remote_code: bool = False
    drafts: bool = False
    tuned_kernels: str | None = None  # what `auto` should prefer on this machine

    def __post_init__(self) -> None:
        parse_device(self.device)
        if self.backend not in (None, OPENVINO, TORCH):
            raise UsageError(f"Unknown backend {self.backend!r}. Use {OPENVINO} or {TORCH}.")
        if self.kernels not in KERNELS:
            raise UsageError(f"Unknown kernels {self.kernels!r}. Use {', '.join(KERNELS)}.")
        if unknown := [key for key in self.torch_config if key not in _TORCH_KEYS]:
            raise UsageError(f"torch_config has no {unknown[0]!r}. Use {' or '.join(_TORCH_KEYS)}.")
        for name, least in ("threads", 1), ("numa_node", 0), ("max_context", 2), ("max_batch", 1):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < least):
                raise UsageError(f"{name} is {value!r}. It must be a whole number from {least} up.")
        size = self.cache_size
        if size is not None and not (type(size) in (int, float) and 0 < size < float("inf")):
            raise UsageError(f"cache_size is {size!r}. It must be a number of gigabytes above 0.")

    @property
    def kind(self) -> str:
        return parse_device(self.device)[0]


def parse_device(name: object) -> tuple[str, int | None]:
    """Takes OpenVINO's GPU.1, torch's xpu:1 and a torch.device alike."""
    found = re.fullmatch(rf"(auto|{'|'.join(KINDS)})(?:[.:]([0-9]{{1,4}}))?", str(name).lower())
    if not found or (found[1] == "auto" and found[2]):
        raise UsageError(f"Unknown device {str(name)!r}. Use auto, {', '.join(KINDS)}.")
    return found[1], int(found[2]) if found[2] else None
