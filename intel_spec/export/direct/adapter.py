"""Reads a LoRA adapter as PEFT saves it."""

import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from intel_spec.errors import UsageError
from intel_spec.export.base.soundness import check_weights
from intel_spec.export.direct.lora_config import MERGE_ELSEWHERE, LoraConfig
from intel_spec.models.families.pipo import ADDED, MAKERS_PAD, PAD_KEY, config_entries
from intel_spec.models.readers.names import usual_name
from intel_spec.models.readers.safetensors import read_tensors
from intel_spec.models.readers.tensors import FLOAT_KINDS, Floats, Tensor
from intel_spec.models.sources import Source, find_files
from intel_spec.models.storage.bundle import Json, ModelFolder, read_json
from intel_spec.models.storage.contents import checksum

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_WHOLE = re.compile(rf"(?:base_model\.model\.)?((?:{'|'.join(ADDED)})\..+)")
_COMPRESSOR = re.compile(r"(?:base_model\.model\.)?compressor\.(\w+)\.")


@dataclass(frozen=True)
class PairedFolder(ModelFolder):
    """A checkpoint's folder, seen as that of the PIPO model which an adapter makes of it."""

    additions: Json = field(default_factory=dict, compare=False, kw_only=True)

    @functools.cached_property
    def config(self) -> Json:
        return ModelFolder(self.path).config | self.additions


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
        folder = find_files(name, [CONFIG, WEIGHTS])
        for file in CONFIG, WEIGHTS:
            if not (folder / file).is_file():
                raise UsageError(f"{name} has no {file}. Name a LoRA adapter that PEFT has saved.")
        sums = checksum(folder / CONFIG) + checksum(folder / WEIGHTS)
        return cls(name, folder, hashlib.sha256(sums.encode()).hexdigest())

    @functools.cached_property
    def pairing(self) -> Json:
        """Gives what it adds to a config if it is PIPO's, which only its tensors tell for sure."""
        found = (_COMPRESSOR.match(name) for name in read_tensors(self.folder / WEIGHTS))
        if not (kind := next((each[1] for each in found if each), None)):
            return {}
        pad = read_json(self.folder / CONFIG).get(PAD_KEY, MAKERS_PAD)
        return config_entries(kind, pad)

    def applied_to(self, source: Source) -> Source:
        """PIPO's adapter makes another kind of model, whose config says so."""
        if not self.pairing or source.folder.is_exported:
            return source
        if source.folder.gguf_files:
            raise UsageError(f"{self.name} is PIPO's, and needs a checkpoint. Name the original.")
        return replace(source, folder=PairedFolder(source.folder.path, additions=self.pairing))

    def whole_tensors(self) -> dict[str, Tensor]:
        """Gives those that PIPO trains whole. They replace any of the checkpoint's."""
        held = read_tensors(self.folder / WEIGHTS) if self.pairing else {}
        found = {name: _WHOLE.fullmatch(name) for name in held if not _FACTOR.fullmatch(name)}
        return {usual_name(each[1]): held[name] for name, each in found.items() if each}

    def updates(self, tensors: Mapping[str, Tensor]) -> dict[str, Update]:
        """Gives the update of each of the model's tensors that has one."""
        config = LoraConfig(self.name, read_json(self.folder / CONFIG))
        held, factors = read_tensors(self.folder / WEIGHTS), dict[str, dict[str, Tensor]]()
        for name, tensor in held.items():
            if self.pairing and _WHOLE.fullmatch(name) and not _FACTOR.fullmatch(name):
                continue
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
