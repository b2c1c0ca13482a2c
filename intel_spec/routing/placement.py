"""Where and how the user asked a model to run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.hardware.profiles import KINDS, OPENVINO, TORCH, profile_of
from intel_spec.models.layers.description import Tap
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.options import FRACTION, ValueRule, at_least, list_of, one_of, real

KERNELS = ("auto", "native", "stock")
# What only the executor offers, for the target alone. The default comes first.
FORMATS = {"cache_format": ("fp16", "int8"), "activation_format": ("int16", "int8")}
_TORCH_KEYS = ("compile", "ipex")
_GIGABYTES = real("a number of gigabytes above 0", lambda value: value > 0)
_VIA_SD = ValueRule(
    "True, or two thresholds from 1 down to 0, and then optionally the share of layers to skip",
    lambda value: (
        list_of("", FRACTION.allows).allows(value) and len(value) in (2, 3) and value[0] >= value[1]
    ),
)
_NUMBERS = {
    "threads": at_least(1),
    "numa_node": at_least(0),
    "max_context": at_least(2),
    "max_batch": at_least(1),
    "tensor_parallel": at_least(1),
    "cache_size": _GIGABYTES,
    "prefix_dir_size": _GIGABYTES,
}


@dataclass(frozen=True)
class ViaSd:
    """The thresholds are for a guess's probability under the slim model, over its best token's."""

    accept_above: float = 0.5
    rewrite_above: float = 0.3
    skipped_share: float = 0.45  # of the target's layers

    @classmethod
    def of(cls, given: bool | Sequence[float] | None) -> "ViaSd | None":
        if given is None or isinstance(given, bool):
            return cls() if given else None
        _VIA_SD.check("lossy_via_sd", given)
        return cls(*given)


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
    tensor_parallel: int | None = None  # the processes, each with a card, that share the target
    cache_size: float | None = None  # gigabytes, for the target and the draft together
    cache_format: str | None = None  # of keys and values
    activation_format: str | None = None  # that 8-bit weights meet
    via_sd: ViaSd | None = None
    prefix_cache: bool = True
    prefix_dir: Path | None = None
    prefix_dir_size: float | None = None  # gigabytes
    weight_format: str | None = None  # for a checkpoint on the torch backend
    trust_remote_code: bool = False
    drafts: bool = False
    taps: tuple[Tap, ...] = ()  # what a target keeps of each token for its drafting head
    keeps_packed: bool = True  # False if its files will not last
    instruction_set: str | None = None  # of the native kernels, if not the newest

    def __post_init__(self) -> None:
        parse_device(self.device)
        if self.backend not in (None, OPENVINO, TORCH):
            raise UsageError(f"Unknown backend {self.backend!r}. Use {OPENVINO} or {TORCH}.")
        if self.kernels not in KERNELS:
            raise UsageError(f"Unknown kernels {self.kernels!r}. Use {', '.join(KERNELS)}.")
        for name, formats in FORMATS.items():
            one_of(*formats, spell=str).check(name, getattr(self, name))
        if unknown := [key for key in self.torch_config if key not in _TORCH_KEYS]:
            raise UsageError(f"torch_config has no {unknown[0]!r}. Use {' or '.join(_TORCH_KEYS)}.")
        for name, kind in _NUMBERS.items():
            kind.check(name, getattr(self, name))
        if self.prefix_dir and not self.prefix_cache:
            raise UsageError("prefix_dir needs the prefix cache, which is off. Drop one of them.")
        if self.prefix_dir_size and not self.prefix_dir:
            raise UsageError("prefix_dir_size bounds a prefix_dir. Name one, or drop the size.")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel or 1

    @property
    def named_format(self) -> str | None:
        """Names the first given option that only the executor takes, if there is one."""
        named = (name for name in FORMATS if getattr(self, name))
        return next(named, "lossy_via_sd" if self.via_sd else None)

    def without_formats(self) -> "Placement":
        return replace(self, cache_format=None, activation_format=None, via_sd=None)

    @property
    def kind(self) -> str:
        return parse_device(self.device)[0]


def format_on(folder: ModelFolder, kind: str, placement: Placement) -> str:
    """Names the torch backend's weights. A bundle's own hold on the device it was made for."""
    profile = profile_of(kind, TORCH)
    if folder.is_prequantized:
        return "int4"
    if folder.record.get("device") == kind:
        return str(folder.record["quantization"]["weight_format"])
    return placement.weight_format or (
        profile.draft_format if placement.drafts else profile.target_format
    )


def parse_device(name: object) -> tuple[str, int | None]:
    """Takes OpenVINO's GPU.1, torch's xpu:1 and a torch.device alike."""
    found = re.fullmatch(rf"(auto|{'|'.join(KINDS)})(?:[.:]([0-9]{{1,4}}))?", str(name).lower())
    if not found or (found[1] == "auto" and found[2]):
        raise UsageError(f"Unknown device {str(name)!r}. Use auto, {', '.join(KINDS)}.")
    return found[1], int(found[2]) if found[2] else None
