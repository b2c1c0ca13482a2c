"""Where and how the user asked a model to run."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.hardware.profiles import KINDS, OPENVINO, TORCH, WEIGHT_FORMATS
from intel_spec.options import (
    ANYTHING,
    FRACTION,
    SWITCH,
    OptionGroup,
    ValueRule,
    at_least,
    list_of,
    one_of,
    option,
    real,
)

Name = str | os.PathLike[str]

_TORCH_KEYS = ("compile", "ipex")
_GIGABYTES = real("a number of gigabytes above 0", lambda value: value > 0)
_VIA_SD = ValueRule(
    "True, or two thresholds from 1 down to 0, and then optionally the share of layers to skip",
    lambda value: (
        isinstance(value, bool)
        or (
            list_of("", FRACTION.allows).allows(value)
            and len(value) in (2, 3)
            and value[0] >= value[1]
        )
    ),
)


@dataclass(frozen=True)
class ViaSd:
    """VIA-SD's settings. A threshold is for a guess's probability over the slim model's best."""

    accept_above: float = 0.5
    rewrite_above: float = 0.3
    skipped_share: float = 0.45  # of the target's layers


@dataclass(frozen=True)
class LoadOptions(OptionGroup):
    """The user's choices for loading a target and its draft, as `Session` takes them."""

    draft_model: Name | None = option(
        None, ANYTHING, "named like the model, or none (default: its own, or else a known one)"
    )
    device: str = option("auto", ANYTHING, f"auto (default), {', '.join(KINDS)}, or as in gpu.1")
    draft_device: str | None = option(None, ANYTHING, "default: the target's")
    backend: str | None = option(
        None, one_of(OPENVINO, TORCH, spell=str), "default: by device and by the weights"
    )
    kernels: str = option(
        "auto",
        one_of("auto", "native", "stock", spell=str),
        "for OpenVINO on a CPU (default: auto)",
    )
    weight_format: str | None = option(
        None, one_of(*WEIGHT_FORMATS, spell=str), "for a checkpoint (default: by device)"
    )
    ov_config: Mapping[str, Any] = option({}, ANYTHING, "repeatable", metavar="NAME=VALUE")
    torch_config: Mapping[str, Any] = option({}, ANYTHING)
    threads: int | None = option(
        None, at_least(1), "default: the fast cores of one socket", metavar="N"
    )
    numa_node: int | None = option(None, at_least(0), "bind the process to this node", metavar="N")
    max_context: int | None = option(
        None, at_least(2), "the longest sequence (default: by device)", metavar="N"
    )
    max_batch: int | None = option(None, at_least(1))
    tensor_parallel: int | None = option(
        None, at_least(1), "shard the target over N cards", metavar="N"
    )
    cache_size: float | None = option(
        None, _GIGABYTES, "bound both models' key-value caches", metavar="GB"
    )
    cache_format: str | None = option(
        None, one_of("fp16", "int8", spell=str), "int8 halves the target's cache"
    )
    activation_format: str | None = option(
        None,
        one_of("int8", "int16", spell=str),
        "for 8-bit weights: int16 is a little finer, and slower with VNNI",
    )
    lossy_via_sd: bool | Sequence[float] = option(
        False,
        _VIA_SD,
        "CHANGES THE TEXT: let some of the layers judge guesses (default: 0.5,0.3,0.45)",
        metavar="ACCEPT,REWRITE[,SKIP]",
    )
    lossy_simsd: bool = option(
        False, SWITCH, "CHANGES THE TEXT: let a diffusion draft choose the order of a block"
    )
    prefix_cache: bool = option(True, SWITCH, "reuse no prompt")
    prefix_dir: Name | None = option(
        None, ANYTHING, "keep prefixes there, for later processes", metavar="FOLDER"
    )
    prefix_dir_size: float | None = option(
        None, _GIGABYTES, "bound that folder (default: 10)", metavar="GB"
    )
    trust_remote_code: bool = option(False, SWITCH, "run code that comes with a model")

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_device(self.device)
        if unknown := [key for key in self.torch_config if key not in _TORCH_KEYS]:
            raise UsageError(f"torch_config has no {unknown[0]!r}. Use {' or '.join(_TORCH_KEYS)}.")
        if self.prefix_dir and not self.prefix_cache:
            raise UsageError("prefix_dir needs the prefix cache, which is off. Drop one of them.")
        if self.prefix_dir_size and not self.prefix_dir:
            raise UsageError("prefix_dir_size bounds a prefix_dir. Name one, or drop the size.")

    @property
    def kind(self) -> str:
        return parse_device(self.device)[0]

    @property
    def ranks(self) -> int:
        return self.tensor_parallel or 1

    @property
    def via_sd(self) -> ViaSd | None:
        if isinstance(given := self.lossy_via_sd, bool):
            return ViaSd() if given else None
        return ViaSd(*given)


def parse_device(name: object) -> tuple[str, int | None]:
    """Takes OpenVINO's GPU.1, torch's xpu:1 and a torch.device alike."""
    found = re.fullmatch(rf"(auto|{'|'.join(KINDS)})(?:[.:]([0-9]{{1,4}}))?", str(name).lower())
    if not found or (found[1] == "auto" and found[2]):
        raise UsageError(f"Unknown device {str(name)!r}. Use auto, {', '.join(KINDS)}.")
    return found[1], int(found[2]) if found[2] else None
