"""Picks the engine for a model. Nothing else reads a device's name."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from intel_spec.backends.engine import Engine
from intel_spec.bundle import ModelFolder
from intel_spec.decoding.runner import Runner
from intel_spec.errors import UsageError

KERNELS = ("auto", "native", "stock")


@dataclass(frozen=True)
class Placement:
    """Where and how the user asked a model to run."""

    device: str = "auto"
    backend: str | None = None
    kernels: str = "auto"
    ov_config: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if str(self.device).lower() not in ("auto", "cpu"):
            raise UsageError(f"The device {self.device!r} is not supported. Use 'cpu'.")
        if self.backend not in (None, "openvino"):
            raise UsageError(f"The backend {self.backend!r} is not supported. Use 'openvino'.")
        if self.kernels not in KERNELS:
            raise UsageError(f"Unknown kernels {self.kernels!r}. Use {', '.join(KERNELS)}.")
        if not importlib.util.find_spec("openvino"):
            raise UsageError("OpenVINO is not installed. Install intel-spec's openvino extra.")


def load_runner(
    folder: ModelFolder, placement: Placement, head_ids: Sequence[int] | None = None
) -> tuple[Runner, Engine]:
    """With `head_ids`, the runner's logits have a column for each of those tokens alone."""
    from intel_spec.backends.paged.loading import load_paged

    return load_paged(folder, placement.kernels, placement.ov_config, head_ids)
