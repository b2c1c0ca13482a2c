"""A described checkpoint, as an OpenVINO model over its mapped weights."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from intel_spec.environment import cache_root
from intel_spec.export.direct.adapter import Adapter, Update
from intel_spec.models.description import Description
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.readers.safetensors import has_safetensors, read_checkpoint
from intel_spec.models.readers.tensors import FloatTensor, Tensor, map_open_file
from intel_spec.models.sources import Source


def describe_source(source: Source) -> Description:
    """Needs no weights."""
    if source.trusted and "auto_map" in source.folder.config:
        raise UndescribedError("its own code is to run")
    return describe(source.folder.config)


@dataclass(frozen=True)
class DirectCheckpoint:
    description: Description
    tensors: Mapping[str, FloatTensor]
    updates: dict[str, Update]

    @classmethod
    def open(cls, source: Source, adapter: Adapter | None) -> "DirectCheckpoint":
        """Checks every tensor's place and shape, and reads none."""
        description = describe_source(source)
        source.download_weights()
        tensors: Mapping[str, FloatTensor]
        if source.folder.gguf_files:
            from intel_spec.models.readers.gguf import GgufWeights

            weights = GgufWeights(source.folder, description)
            tensors = {name: weights.tensor(name) for name in weights.names}
        elif has_safetensors(source.folder.path):
            tensors = read_checkpoint(source.folder.path, source.name, description)
        else:
            raise UndescribedError("its weights are not in safetensors")
        return cls(description, tensors, adapter.updates(tensors) if adapter else {})

    @contextlib.contextmanager
    def as_graph(self, widens: bool = False) -> Iterator[Any]:
        """Matrices that are merged, dequantized or, if it `widens`, made float32 wait in a file."""
        from intel_spec.export.direct.graph import build_graph

        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_root()) as spill:  # even a kill leaves nothing of it
            places, mapped = {}, dict[str, Tensor]()
            for name, tensor in self.tensors.items():
                update = self.updates.get(name)
                if (
                    isinstance(tensor, Tensor)
                    and not update
                    and (tensor.kind == "f32" or not widens)
                ):
                    mapped[name] = tensor
                else:
                    values = update.applied_to(tensor) if update else tensor.floats()
                    places[name] = slice(spill.tell(), spill.tell() + spill.write(values.data))
            spill.flush()
            data = map_open_file(spill)
            changed = {
                n: Tensor("f32", self.tensors[n].shape, data[at]) for n, at in places.items()
            }
            yield build_graph(self.description, mapped | changed)
