"""Reads a LoRA adapter as PEFT saves it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from intel_spec.errors import UsageError
from intel_spec.models.bundle import Json, read_json
from intel_spec.models.contents import checksum
from intel_spec.models.readers.names import usual_name
from intel_spec.models.readers.safetensors import read_tensors
from intel_spec.models.readers.tensors import Floats, FloatTensor, Tensor
from intel_spec.models.sources import find_files

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_MERGE_ELSEWHERE = "Merge it with PEFT's merge_and_unload, and export the result."
# Variants whose update is not the product of the two factors alone.
_UNSUPPORTED = ("use_dora", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens")


@dataclass(frozen=True)
class Update:
    down: Tensor  # [rank, inputs]
    up: Tensor  # [rows, rank]
    scale: float

    def applied_to(self, matrix: FloatTensor) -> Floats:
        return matrix.floats() + (self.up.floats() * self.scale) @ self.down.floats()


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    fingerprint: str

    @classmethod
    def find(cls, name: str) -> "Adapter":
        folder = find_files(name, [_CONFIG, _WEIGHTS])
        for file in _CONFIG, _WEIGHTS:
            if not (folder / file).is_file():
                raise UsageError(f"{name} has no {file}. Name a LoRA adapter that PEFT has saved.")
        sums = checksum(folder / _CONFIG) + checksum(folder / _WEIGHTS)
        return cls(name, folder, hashlib.sha256(sums.encode()).hexdigest())

    def updates(self, tensors: Mapping[str, FloatTensor]) -> dict[str, Update]:
        """Gives the update of each of the model's tensors that has one."""
        config, factors = self._config(), dict[str, dict[str, Tensor]]()
        for name, tensor in read_tensors(self.folder / _WEIGHTS).items():
            if not (found := _FACTOR.fullmatch(name)):
                raise UsageError(
                    f"{self.name} holds {name}, which is no factor. {_MERGE_ELSEWHERE}"
                )
            factors.setdefault(usual_name(found[1]), {})[found[2]] = tensor
        if not factors:
            raise UsageError(f"{self.name} holds no weights. Save the adapter again.")
        updates = {}
        for module, pair in factors.items():
            shapes = {half: each.shape for half, each in pair.items()}
            rank = next(iter(shapes.get("A", ())), 0)
            rows, *inputs = matrix.shape if (matrix := tensors.get(f"{module}.weight")) else (0,)
            if not rank or not inputs or shapes != {"A": (rank, *inputs), "B": (rows, rank)}:
                raise UsageError(
                    f"{self.name} changes {module} in a way that does not fit the model. "
                    f"Name the model that it was trained on. {_MERGE_ELSEWHERE}"
                )
            updates[f"{module}.weight"] = Update(pair["A"], pair["B"], _scale(config, module, rank))
        return updates

    def _config(self) -> Json:
        config = read_json(self.folder / _CONFIG)
        if config.get("peft_type", "LORA") != "LORA":
            raise UsageError(f"{self.name} is not a LoRA adapter. {_MERGE_ELSEWHERE}")
        for name in filter(config.get, _UNSUPPORTED):
            raise UsageError(f"{self.name} sets {name}, which is not supported. {_MERGE_ELSEWHERE}")
        return config


def _scale(config: Json, module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = float(next(own, config.get("lora_alpha", 8)))
    return alpha / float(rank**0.5 if config.get("use_rslora") else rank)
