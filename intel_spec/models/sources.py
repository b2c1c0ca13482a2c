"""Finds a model by its hub id or folder. Weights are downloaded only when they are needed."""

import glob
import hashlib
import os
import posixpath
import re
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from intel_spec.errors import ModelError, UsageError
from intel_spec.models.bundle import (
    DECODER_GRAPH,
    DRAFT_FOLDER,
    GRAPH,
    LANGUAGE_GRAPH,
    MTP_GRAPH,
    TEMPLATES_FOLDER,
    ModelFolder,
    describe_bundle,
)
from intel_spec.models.staging import recover
from intel_spec.models.writing import has_too_long_name

if TYPE_CHECKING:
    from intel_spec.models.heads.description import Head

SELF = "self"  # as the name of a draft: a copy of the target
_SMALL_FILES = [
    "*.json",
    "*.txt",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "*.py",
    "tokenizer.model.v?",
    GRAPH,
    DECODER_GRAPH,
    LANGUAGE_GRAPH,
    MTP_GRAPH,
]
_TAGGED = re.compile(r"([\w.-]+/[\w.-]+):(\w+)")
_TEMPLATES = f"{TEMPLATES_FOLDER}/*"
_EXPORTED_FILES = ["openvino_*", f"{DRAFT_FOLDER}/*", _TEMPLATES]
_CHECKPOINT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


@dataclass(frozen=True)
class Hub:
    """The download arguments of transformers."""

    revision: str | None = None
    subfolder: str = ""
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False
    gguf_file: str | None = None


@dataclass(frozen=True)
class Source:
    name: str
    folder: ModelFolder
    revision: str | None  # the hub's commit; None for a local folder
    trusted: bool = False  # whether its own code may run
    hub: Hub = Hub()
    digest: str | None = None  # of its contents, if it lies in a passing folder
    head: "Head | None" = None  # its description, once it is known to be a head of some target

    def download_weights(self) -> None:
        path = self.folder.path
        if self.folder.gguf_files:
            return
        if self.folder.is_exported:
            self._download([*_EXPORTED_FILES, *self.folder.record.get("files", ())])
            return
        for pattern in _CHECKPOINT_FILES:
            self._download([pattern, _TEMPLATES])
            if any(path.glob(pattern)):
                return
        raise ModelError(
            f"{self.name} has no weights. Name a model with model.safetensors or {GRAPH}."
        )

    def open_folders(self) -> tuple[ModelFolder, ModelFolder | None]:
        """The model, and the draft that a bundle holds beside it."""
        draft = describe_bundle(self.folder.path).draft if self.folder.is_exported else None
        if draft and not (draft.path / "config.json").exists():
            self._download([f"{DRAFT_FOLDER}/*.json"])
        return self.folder, draft

    def as_own_draft(self) -> "Source":
        if self.folder.is_exported:
            raise UsageError(
                f"{self.name} is already exported, so no draft can be made from it. "
                "Name its checkpoint as the target or as the draft."
            )
        return self

    def fingerprint(self) -> str:
        """Changes when the model does."""
        if known := self.digest or self.revision:
            return known + self.hub.subfolder
        files = sorted(file for file in self.folder.path.iterdir() if file.is_file())
        facts = [
            (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files
        ]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _download(self, patterns: list[str]) -> None:
        if self.revision:
            _snapshot(self.name, replace(self.hub, revision=self.revision), patterns)


def find_source(
    name: str | os.PathLike[str], trusted: bool = False, hub: Hub | None = None
) -> Source:
    if not os.fspath(name).strip():
        raise ModelError("The model's name is empty. Give a hub id or a folder.")
    path, hub, commit = Path(name).expanduser(), hub or Hub(), None
    if has_too_long_name(path / hub.subfolder):
        raise ModelError(
            f"The name {path / hub.subfolder} is too long for a folder or a hub id. Check it."
        )
    if file := _find_gguf(os.fspath(name), path, hub):
        from intel_spec.models.gguf.folder import folder_for  # --help must not wait for numpy

        return Source(os.fspath(name), folder_for(file), None, trusted, hub)
    recover(path / hub.subfolder)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises inside a folder that is closed to us
        name = path / hub.subfolder
        if hub.revision not in (None, "main"):
            raise UsageError(f"{path} is a folder, which has no revision. Drop the revision.")
    elif os.path.exists(path):  # noqa: PTH110
        raise ModelError(
            f"{path} is a file. Name the folder that holds the model, or a .gguf file."
        )
    else:
        nested = [posixpath.join(hub.subfolder, "*/*")]
        path = _snapshot(
            os.fspath(name), hub, _SMALL_FILES, ignore_patterns=nested, shows_progress=False
        )
        commit = path.name
    path /= hub.subfolder
    source = Source(os.fspath(name), describe_bundle(path).target, commit, trusted, hub)
    if not source.folder.is_exported and not (path / "config.json").exists():
        raise ModelError(
            f"{source.name} holds no model: it has no config.json. "
            "Name a bundle, an OpenVINO export or a transformers checkpoint."
        )
    return source


def _find_gguf(name: str, path: Path, hub: Hub) -> Path | None:
    """Takes a file, a folder or a hub id with gguf_file, or a name such as org/model:Q4_K_M."""
    if path.suffix.lower() == ".gguf" and os.path.isfile(path):  # noqa: PTH113
        return path
    tagged = None if os.path.exists(path) else _TAGGED.fullmatch(name)  # noqa: PTH110
    if hub.gguf_file:
        patterns = [re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(hub.gguf_file))]
    elif tagged:
        tags = {tagged[2].upper(), tagged[2].lower()}
        patterns = [f"*[-._]{tag}{part}.gguf" for tag in tags for part in ("", "-*-of-*")]
    else:
        return None
    if not os.path.isdir(path):  # noqa: PTH112
        path = _snapshot(tagged[1] if tagged else name, hub, patterns)
    folder = path / hub.subfolder
    names = (each.relative_to(folder).as_posix() for each in folder.rglob("*.gguf"))
    found = [n for n in names if "mmproj" not in n and any(fnmatch(n, each) for each in patterns)]
    if not found:
        raise ModelError(
            f"{name} has no GGUF file that matches {min(patterns)}. Name one with gguf_file."
        )
    return folder / min(found, key=lambda each: (len(each), each))


def find_files(name: str, patterns: list[str]) -> Path:
    """Returns the folder of this name, or else downloads these files of a hub id."""
    path = Path(name).expanduser()
    return path if os.path.isdir(path) else _snapshot(name, Hub(), patterns)  # noqa: PTH112


def _snapshot(
    name: str, hub: Hub, patterns: list[str], shows_progress: bool = True, **options: Any
) -> Path:
    from intel_spec.models.download import download

    options |= asdict(hub)
    subfolder, _ = options.pop("subfolder"), options.pop("gguf_file")
    patterns = [posixpath.join(subfolder, pattern) for pattern in patterns]
    return download(name, shows_progress, allow_patterns=patterns, **options)
