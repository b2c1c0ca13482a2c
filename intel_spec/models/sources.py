"""Finds a model by its hub id or folder. Weights are downloaded only when they are needed."""

import glob
import hashlib
import os
import re
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from intel_spec.errors import ModelError, UsageError
from intel_spec.models.storage.bundle import (
    DECODER_GRAPH,
    DRAFT_FOLDER,
    GRAPH,
    LANGUAGE_GRAPH,
    MTP_GRAPH,
    TEMPLATES_FOLDER,
    ModelFolder,
    describe_bundle,
    read_json,
)
from intel_spec.models.storage.contents import stamp, verify_weights
from intel_spec.models.storage.staging import recover
from intel_spec.models.storage.writing import has_too_long_name

if TYPE_CHECKING:
    from intel_spec.models.download import Listing
    from intel_spec.models.heads.description import DraftHead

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
    """A model that was found by its name, whose weights may still be on the hub."""

    name: str
    folder: ModelFolder
    revision: str | None  # the hub's commit; None for a local folder
    trusted: bool = False  # whether its own code may run
    hub: Hub = Hub()
    digest: str | None = None  # of its contents, if it lies in a passing folder
    head: "DraftHead | None" = None  # its description, once it is known to be a head of some target
    listing: "Listing | None" = field(default=None, compare=False, repr=False)  # on the hub

    def download_weights(self) -> None:
        """Makes sure that the weights are here, and that an export's are as it wrote them."""
        path = self.folder.path
        if self.folder.gguf_files:
            return
        if self.folder.is_exported:
            self._download([*_EXPORTED_FILES, *self.folder.record.get("files", ())], True)
            verify_weights(self.folder)
            return
        for pattern in _CHECKPOINT_FILES:
            if self.listing and self.listing.find([pattern]):
                self._download([pattern, _TEMPLATES], True)
                return
            if any(path.glob(pattern)):
                return
        raise ModelError(
            f"{self.name} has no weights. Name a model with model.safetensors or {GRAPH}."
        )

    def open_folders(self) -> tuple[ModelFolder, ModelFolder | None]:
        """The model, and the draft that a bundle holds beside it."""
        draft = describe_bundle(self.folder.path).draft if self.folder.is_exported else None
        if draft and not (draft.path / "config.json").exists():
            self._download([f"{DRAFT_FOLDER}/*.json"], False)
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
        path = self.folder.path
        facts = sorted(stamp(f) for f in (*path.iterdir(), *path.glob(_TEMPLATES)) if f.is_file())
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _download(self, patterns: list[str], has_weights: bool) -> None:
        if self.listing:
            self.listing.fetch(self.listing.find(patterns), has_weights)


def find_source(
    name: str | os.PathLike[str], trusted: bool = False, hub: Hub | None = None
) -> Source:
    if not os.fspath(name).strip():
        raise ModelError("The model's name is empty. Give a hub id or a folder.")
    path, hub, listing = Path(name).expanduser(), hub or Hub(), None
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
        listing = _list(os.fspath(name), hub)
        listing.fetch(listing.find(_SMALL_FILES, nested=False), has_weights=False)
        path = listing.folder
    path /= hub.subfolder
    folder, commit = describe_bundle(path).target, listing.commit if listing else None
    if listing and listing.if_partial and not _is_whole(folder):
        raise listing.if_partial
    source = Source(os.fspath(name), folder, commit, trusted, hub, listing=listing)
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
        patterns = [_all_parts(hub.gguf_file)]
    elif tagged:
        tags = {tagged[2].upper(), tagged[2].lower()}
        patterns = [f"*[-._]{tag}{part}.gguf" for tag in tags for part in ("", "-*-of-*")]
    else:
        return None
    listing = None if os.path.isdir(path) else _list(tagged[1] if tagged else name, hub)  # noqa: PTH112
    folder = (listing.folder if listing else path) / hub.subfolder
    here = (each.relative_to(folder).as_posix() for each in folder.rglob("*.gguf"))
    names = listing.find(["*.gguf"]) if listing else here
    found = [n for n in names if "mmproj" not in n and any(fnmatch(n, each) for each in patterns)]
    if not found:
        raise (listing and listing.if_partial) or ModelError(
            f"{name} has no GGUF file that matches {min(patterns)}. Name one with gguf_file."
        )
    first = min(found, key=lambda each: (len(each), each))
    if listing:
        listing.fetch(listing.find([_all_parts(first)]), has_weights=True)
    return folder / first


def _all_parts(gguf_file: str) -> str:
    return re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(gguf_file))


def find_files(name: str, files: list[str]) -> Path:
    """Returns the folder of this name, or else downloads these files of a hub id."""
    if os.path.isdir(path := Path(name).expanduser()):  # noqa: PTH112
        return path
    listing = _list(name, Hub())
    if listing.if_partial and len(listing.find(files)) < len(files):
        raise listing.if_partial
    listing.fetch(listing.find(files), has_weights=True)
    return listing.folder


def _list(name: str, hub: Hub) -> "Listing":
    from intel_spec.models.download import Listing

    return Listing.of(name, hub)


def _is_whole(folder: ModelFolder) -> bool:
    """Judges a download by its own files, where no listing says what belongs to it."""
    path = folder.path
    if not (path / "config.json").is_file():
        return False
    if folder.is_exported:
        graphs = [each.with_suffix(".bin").name for each in folder.graphs]
        return all((path / name).is_file() for name in folder.record.get("files") or graphs)
    for name in "model.safetensors", "pytorch_model.bin":
        index = path / f"{name}.index.json"
        shards = (read_json(index).get("weight_map") or {}).values() if index.is_file() else ()
        if (path / name).is_file() or (shards and all((path / each).is_file() for each in shards)):
            return True
    return False
