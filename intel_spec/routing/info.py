"""What routing may know of a model. All of it can be read before any weights are downloaded."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from intel_spec.models.families import describe, scheme_of, writes
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.families.schemes import Scheme
from intel_spec.models.head_folders import BuiltInFolder
from intel_spec.models.heads import is_head
from intel_spec.models.layers.description import Description, Writes
from intel_spec.models.storage.bundle import Json, ModelFolder

Storage = Literal["checkpoint", "IR", "safetensors", "GGUF", "float GGUF"]
# OpenVINO can page the cache of a pageable model. A cap on the scores prevents it.
Form = Literal[
    "pageable model",
    "unpageable model",
    "hybrid",
    "diffusion model",
    "PIPO model",
    "encoder-decoder",
    "head",
]
# Those that write several tokens at a time, by what they write. Only the executor runs them.
EXECUTOR_FORMS: dict[Writes, Form] = {"blocks": "diffusion model", "pairs": "PIPO model"}

_QUANTIZED = re.compile(rb'element_type="(?:[ui][1-8]|nf4|f[48]e\w+)"')


@dataclass(frozen=True)
class ModelInfo:
    """The facts about one model that decide its engine. By default it is any checkpoint."""

    folder: ModelFolder = field(default=ModelFolder(Path()))  # routing only names it
    storage: Storage = "checkpoint"
    form: Form = "pageable model"
    config: Json = field(default_factory=dict, repr=False)
    graph: bytes = field(default=b"", repr=False)  # an IR's XML
    planned_kind: str | None = None  # of the device that it was made for
    gguf_name: str = ""
    description: Description | None = field(default=None, compare=False, repr=False)
    undescribed: str | None = None  # why no family describes it
    scheme: Scheme | None = None  # of a quantized checkpoint that a family describes

    @property
    def is_exported(self) -> bool:
        return self.storage in ("IR", "safetensors")

    @functools.cached_property
    def has_float_graph(self) -> bool:
        return bool(self.graph) and not _QUANTIZED.search(self.graph)

    @property
    def needs_executor(self) -> bool:
        return self.writes != "tokens"

    @property
    def writes(self) -> Writes:
        return next((kind for kind, form in EXECUTOR_FORMS.items() if form == self.form), "tokens")

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.folder, BuiltInFolder)


def read_info(folder: ModelFolder) -> ModelInfo:
    description, undescribed, form = None, None, _form_by_config(folder)
    if form != "head":  # whose description depends on its target
        try:
            description = describe(folder.config)
        except UndescribedError as reason:
            undescribed = str(reason)
        else:
            form = "hybrid" if description.is_recurrent else form
        form = EXECUTOR_FORMS.get(writes(folder.config), form)
    return ModelInfo(
        folder,
        _storage(folder),
        form,
        folder.text_config,
        folder.graph.read_bytes() if folder.graph.is_file() else b"",
        "cpu" if folder.is_quantized_gguf else folder.record.get("device"),
        next((file.name for file in folder.gguf_files), ""),
        description,
        undescribed,
        _scheme(folder) if description or isinstance(folder, BuiltInFolder) else None,
    )


def _scheme(folder: ModelFolder) -> Scheme | None:
    """An export keeps its checkpoint's config, and a built-in head lies among its target's."""
    return None if folder.is_exported else scheme_of(ModelFolder(folder.path).config)


def _form_by_config(folder: ModelFolder) -> Form:
    if is_head(folder.config):
        return "head"
    if folder.is_encoder_decoder:
        return "encoder-decoder"
    return "unpageable model" if folder.score_cap else "pageable model"


def _storage(folder: ModelFolder) -> Storage:
    if folder.gguf_files:
        return "GGUF" if folder.is_quantized_gguf else "float GGUF"
    if not folder.is_exported:
        return "checkpoint"
    return "safetensors" if folder.has_safetensors else "IR"
