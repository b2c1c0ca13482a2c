"""A described checkpoint, as an OpenVINO model over its mapped weights."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from intel_spec.environment import cache_root
from intel_spec.export.direct.adapter import Adapter, Update
from intel_spec.models.description import Description
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.readers.safetensors import has_safetensors, read_checkpoint
from intel_spec.models.readers.tensors import Tensor, map_open_file
from intel_spec.models.sources import Source


def describe_source(source: Source) -> Description:
    """Needs no weights."""
    if source.trusted and "auto_map" in source.folder.config:
        raise UndescribedError("its own code is to run")
    return describe(source.folder.config)


@dataclass(frozen=True)
class DirectCheckpoint:
    description: Description
    tensors: dict[str, Tensor]
    updates: dict[str, Update]

    @classmethod
    def open(cls, source: Source, adapter: Adapter | None) -> "DirectCheckpoint":
        """Checks every tensor's place and shape, and reads none."""
        description = describe_source(source)
        source.download_weights()
        if not has_safetensors(source.folder.path):
            raise UndescribedError("its weights are not in safetensors")
        tensors = read_checkpoint(source.folder.path, source.name, description)
        return cls(description, tensors, adapter.updates(tensors) if adapter else {})

    @contextlib.contextmanager
    def as_graph(self, widens: bool = False) -> Iterator[Any]:
        """Matrices that are merged, or that it `widens` to float32, wait in a file."""
        from intel_spec.export.direct.graph import build_graph

        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_root()) as spill:  # even a kill leaves nothing of it
            places = {}
            for name, tensor in self.tensors.items():
                update = self.updates.get(name)
                if update or (widens and tensor.kind != "f32"):
                    values = update.applied_to(tensor) if update else tensor.floats()
                    places[name] = slice(spill.tell(), spill.tell() + spill.write(values.data))
            spill.flush()
            data = map_open_file(spill)
            changed = {
                n: Tensor("f32", self.tensors[n].shape, data[at]) for n, at in places.items()
            }
            yield build_graph(self.description, self.tensors | changed)
