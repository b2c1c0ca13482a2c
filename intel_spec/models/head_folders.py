"""Finds the head that a folder holds, or that a target has built in."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from intel_spec.errors import UsageError
from intel_spec.models.families import describe, describe_or_none, language_config
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.heads import describe_head, is_head
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.heads.mtp import may_have_mtp
from intel_spec.models.readers.names import built_in_prefix
from intel_spec.models.readers.safetensors import has_safetensors, tensor_names
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import MTP_GRAPH, Json, ModelFolder


@dataclass(frozen=True)
class BuiltInFolder(ModelFolder):
    """A target's folder, seen as that of the head which lies among its weights."""

    @functools.cached_property
    def config(self) -> Json:
        layers = language_config(ModelFolder(self.path).config)
        return {"speculators_model_type": "mtp", "transformer_layer_config": layers}

    @property
    def graph(self) -> Path:
        return self.path / MTP_GRAPH

    @property
    def embedding_graphs(self) -> dict[str, Path]:
        return {}

    def read_output_ids(self) -> None:
        return None


def head_in(
    folder: ModelFolder, target: ModelFolder, names: tuple[str, str] | None = None
) -> DraftHead | None:
    """Gives None for a whole model. `names` are what the user has called the two."""
    if not is_head(folder.config):
        return None
    name, target_name = names or (folder.path, target.path)
    try:
        description = describe(target.config)
    except UndescribedError as reason:
        raise UsageError(
            f"{name} is a head, and {target_name} cannot hand it hidden states, since {reason}. "
            "Use a whole model as the draft."
        ) from None
    try:
        return describe_head(folder.config, description)
    except UndescribedError as reason:
        raise UsageError(
            f"The head {name} cannot draft for {target_name}: {reason}. "
            "Use a head that was made for this target, or train one with --train-head."
        ) from None


def as_draft_of(draft: Source, target: Source) -> Source:
    """A head's description depends on its target, so its source carries it from here on."""
    return replace(draft, head=head_in(draft.folder, target.folder, (draft.name, target.name)))


def find_built_in(target: Source, may_download: bool = True) -> Source | None:
    """A config may still announce a head that was dropped when the model was tuned."""
    folder = target.folder
    if not (may_have_mtp(language_config(folder.config)) and describe_or_none(folder.config)):
        return None
    if folder.is_exported:
        is_there = (folder.path / MTP_GRAPH).is_file()
    elif not (is_there := bool(folder.gguf_files)):
        if may_download and not has_safetensors(folder.path):
            target.download_weights()
        names = tensor_names(folder.path) if has_safetensors(folder.path) else ()
        is_there = bool(built_in_prefix(names))
    if not is_there:
        return None
    return as_draft_of(replace(target, folder=BuiltInFolder(folder.path)), target)
