"""A described checkpoint, as an OpenVINO model over its mapped weights."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from intel_spec.environment import cache_root, require_full_install
from intel_spec.export.direct.adapter import Adapter, Update
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.families.vision import Vision, describe_vision
from intel_spec.models.head_folders import BuiltInFolder
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.readers.heads import choose_head_tensors
from intel_spec.models.readers.index import TensorIndex
from intel_spec.models.readers.safetensors import (
    choose_encoder,
    choose_tensors,
    has_safetensors,
    read_checkpoint,
)
from intel_spec.models.readers.stacks import SCALES, alternate
from intel_spec.models.readers.tensors import Tensor, map_open_file
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.info import read_info

_ALIGNMENT = 64


def describe_source(source: Source) -> Description:
    """Needs no weights."""
    if source.head:
        return source.head
    has_own_code = source.trusted and "auto_map" in source.folder.config
    if has_own_code and not read_info(source.folder).needs_executor:
        raise UndescribedError("its own code is to run")
    return describe(source.folder.config)


@dataclass(frozen=True)
class DirectCheckpoint:
    """A description with its mapped tensors, from which a graph can be built."""

    description: Description
    tensors: TensorIndex
    updates: dict[str, Update]
    vision: tuple[Vision, dict[str, Tensor]] | None = None  # if it sees
    token_ids: list[int] | None = None  # of a head's reduced vocabulary

    @classmethod
    def open(cls, source: Source, adapter: Adapter | None) -> "DirectCheckpoint":
        """Checks every tensor's place and shape, and reads none."""
        description = describe_source(source)
        source.download_weights()
        vision = None
        if source.folder.gguf_files:
            from intel_spec.models.gguf.projector import read_encoder
            from intel_spec.models.gguf.weights import index_gguf

            tensors = index_gguf(source.folder, description)
            if (file := source.folder.projector) and not source.head:
                encoder = describe_vision(source.folder.config)
                vision = encoder, read_encoder(file, encoder)
        elif source.head:
            is_built_in = isinstance(source.folder, BuiltInFolder)
            own = choose_head_tensors(_read_head(source), source.name, source.head, is_built_in)
            return cls(own.head, own.tensors, {}, token_ids=own.token_ids)
        elif has_safetensors(source.folder.path):
            held = read_checkpoint(source.folder.path, source.name)
            held |= adapter.whole_tensors() if adapter else {}
            tensors = choose_tensors(held, source.name, description)
            vision = None if description.pairing else _read_vision(source, held)
        else:
            raise UndescribedError("its weights are not in safetensors")
        return cls(description, tensors, adapter.updates(tensors) if adapter else {}, vision)

    def write_config(self, source: Source, folder: Path) -> None:
        """Writes a config that may be no file of the source's, and any reduced vocabulary."""
        (folder / "config.json").write_text(json.dumps(source.folder.config, indent=2), "utf-8")
        if self.token_ids:
            ModelFolder(folder).write_output_ids(self.token_ids)

    @contextlib.contextmanager
    def mapped_tensors(self, widens: bool = False) -> Iterator[dict[str, Tensor]]:
        """What is stacked, merged, dequantized or, if it `widens`, made float32 waits in a file."""
        tensors = dict(self.tensors)
        for experts in self.description.parts(Experts):
            _join_alternating(tensors, experts)
        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_root()) as spill:  # even a kill leaves nothing of it
            places = {}
            for name, tensor in tensors.items():
                update, start, kind = self.updates.get(name), spill.tell(), tensor.kind
                if update or (widens and kind in ("f16", "bf16")):
                    spill.write((update.applied_to(tensor) if update else tensor.floats()).data)
                    kind = "f32"
                elif tensor.is_mapped:
                    continue
                else:
                    spill.writelines(np.ascontiguousarray(each).data for each in tensor.pieces())
                places[name] = kind, slice(start, spill.tell())
                spill.write(bytes(-spill.tell() % _ALIGNMENT))
            spill.flush()
            data = map_open_file(spill)
            for name, (kind, place) in places.items():
                tensors[name] = Tensor(kind, tensors[name].shape, data[place])
            yield tensors

    def graph_over(self, tensors: dict[str, Tensor]) -> Any:
        from intel_spec.export.direct.graph import build_graph
        from intel_spec.export.direct.head import build_head_graph

        if isinstance(self.description, DraftHead):
            return build_head_graph(self.description, tensors)
        return build_graph(self.description, tensors, bool(self.vision))


def _read_head(source: Source) -> dict[str, Tensor]:
    if has_safetensors(source.folder.path):
        return read_checkpoint(source.folder.path, source.name)
    require_full_install(f"{source.name} is not in safetensors. Reading it")
    from intel_spec.export.base.pickles import read_pickles

    return read_pickles(source.folder.path)


def _join_alternating(tensors: dict[str, Tensor], experts: Experts) -> None:
    gate, up, joined = experts.each.gate, experts.each.up, experts.alternating
    for part in ".weight", f".weight{SCALES}", ".bias":
        if gate and joined and gate.name + part in tensors:
            pair = (tensors.pop(each.name + part) for each in (gate, up))
            stacks = (Tensor("f32", t.shape, t.floats) if t.is_mapped else t for t in pair)
            tensors[joined.name + part] = alternate(*stacks)


def _read_vision(
    source: Source, held: dict[str, Tensor]
) -> tuple[Vision, dict[str, Tensor]] | None:
    try:
        vision = describe_vision(source.folder.config)
    except UndescribedError:
        return None
    return (vision, own) if (own := choose_encoder(held, source.name, vision)) else None
