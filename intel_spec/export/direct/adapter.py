"""Reads a LoRA adapter as PEFT saves it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from intel_spec.errors import UsageError
from intel_spec.export.base.soundness import check_weights
from intel_spec.export.direct.lora_config import MERGE_ELSEWHERE, LoraConfig
from intel_spec.models.readers.names import usual_name
from intel_spec.models.readers.safetensors import read_tensors
from intel_spec.models.readers.tensors import FLOAT_KINDS, Floats, Tensor
from intel_spec.models.sources import find_files
from intel_spec.models.storage.bundle import read_json
from intel_spec.models.storage.contents import checksum

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True)
class Update:
    """What an adapter adds to one matrix."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rows, rank]
    scale: float

    def applied_to(self, matrix: Tensor) -> Floats:
        return matrix.floats() + (self.up.floats() * self.scale) @ self.down.floats()


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, as its updates by the names of their matrices."""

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

    def updates(self, tensors: Mapping[str, Tensor]) -> dict[str, Update]:
        """Gives the update of each of the model's tensors that has one."""
        config = LoraConfig(self.name, read_json(self.folder / _CONFIG))
        held, factors = read_tensors(self.folder / _WEIGHTS), dict[str, dict[str, Tensor]]()
        for name, tensor in held.items():
            if not (found := _FACTOR.fullmatch(name)) or tensor.kind not in FLOAT_KINDS:
                raise UsageError(f"{self.name} holds {name}, which is no factor. {MERGE_ELSEWHERE}")
            factors.setdefault(found[1], {})[found[2]] = tensor
        if not factors:
            raise UsageError(f"{self.name} holds no weights. Save the adapter again.")
        check_weights(self.name, held)
        updates = {}
        for module, pair in factors.items():
            shapes, name = (
                {h: each.shape for h, each in pair.items()},
                f"{usual_name(module)}.weight",
            )
            rank = next(iter(shapes.get("A", ())), 0)
            rows, *inputs = tensors[name].shape if name in tensors else (0,)
            if not rank or not inputs or shapes != {"A": (rank, *inputs), "B": (rows, rank)}:
                raise UsageError(
                    f"{self.name} changes {module} in a way that does not fit the model. "
                    f"Name the model that it was trained on. {MERGE_ELSEWHERE}"
                )
            updates[name] = Update(pair["A"], pair["B"], config.scale(module, rank))
        return updates
