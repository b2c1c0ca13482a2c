"""Finds a model on disk, on the hub or in Ollama. Weights are downloaded only when needed."""

import functools
import hashlib
import logging
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from intel_spec.errors import ModelError, UsageError
from intel_spec.models import ollama, tags
from intel_spec.models.storage.bundle import (
    DECODER_GRAPH,
    DRAFT_FOLDER,
    GRAPH,
    LANGUAGE_GRAPH,
    MANIFEST,
    MTP_GRAPH,
    TEMPLATES_FOLDER,
    ModelFolder,
    describe_bundle,
    read_json,
)
from intel_spec.models.storage.contents import CHECKPOINT_FILES, stamp, verify_weights
from intel_spec.models.storage.staging import recover
from intel_spec.models.storage.writing import has_too_long_name

if TYPE_CHECKING:
    from intel_spec.models.download import Listing
    from intel_spec.models.heads.description import DraftHead

logger = logging.getLogger(__name__)

# As the name of a draft: a copy of the target, the best that is known, and not even its own.
SELF, AUTO, NONE = "self", "auto", "none"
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
_HOSTS = "|".join(map(re.escape, ollama.HUB_HOSTS))
_ON_HUB = re.compile(rf"(?:(?:https?://)?(?:{_HOSTS})/)?([\w.-]+/[\w.-]+)/?(?::(.+))?")
_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+(:.+)?)?")  # Ollama may have a model of such a name too
_BLOB = re.compile(r"sha256-[0-9a-f]{64}")  # a file in Ollama's store
_MOST_LISTED = 30
_TEMPLATES = f"{TEMPLATES_FOLDER}/*"
_EXPORTED_FILES = ["openvino_*", f"{DRAFT_FOLDER}/*", _TEMPLATES]
_OTHER_WEIGHTS = [*CHECKPOINT_FILES, "openvino_*.xml", MANIFEST]  # which win over GGUF files

# How much of a GGUF model to download: only its header, its weights, or its projector too.
Needs = Literal["header", "text", "images"]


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
        for pattern in CHECKPOINT_FILES:
            if self.listing and self.listing.find([pattern]):
                self._download([pattern, _TEMPLATES], True)
                return
            if any(path.glob(pattern)):
                return
        raise ModelError(
            f"{self.name} has no weights. Name a model with model.safetensors or {GRAPH}."
        )

    def bytes_due(self) -> int:
        """Counts those of a checkpoint's weights that are still to be downloaded."""
        if not (listing := self.listing):
            return 0
        choices = (listing.find([pattern]) for pattern in CHECKPOINT_FILES)
        return listing.bytes_due(next(filter(None, choices), []))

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
    name: str | os.PathLike[str],
    trusted: bool = False,
    hub: Hub | None = None,
    needs: Needs = "images",
) -> Source:
    """A path comes first. Then comes the hub for a name that it could have, and then Ollama."""
    if not (text := os.fspath(name)).strip():
        raise ModelError("The model's name is empty. Give a hub id or a folder.")
    path, hub = Path(name).expanduser(), hub or Hub()
    if has_too_long_name(path / hub.subfolder):
        raise ModelError(
            f"The name {path / hub.subfolder} is too long for a folder or a hub id. Check it."
        )
    recover(path / hub.subfolder)
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises inside a folder that is closed to us
        return replace(_find_on_disk(text, path, hub), trusted=trusted)
    names_hub_files = hub.revision or hub.subfolder or hub.gguf_file
    manifest = None if names_hub_files else ollama.find_manifest(text)
    if manifest and not _HUB_ID.fullmatch(text):
        return _find_in_ollama(text, manifest, trusted, hub)
    try:
        listing, model = _find_on_hub(text, hub)
    except ModelError as error:
        if manifest:
            return _find_in_ollama(text, manifest, trusted, hub)
        if names_hub_files or not (absence := ollama.absence(text)):
            raise
        raise ModelError(f"{error} {absence}") from error
    if manifest:
        _warn_once(
            f"{text} is taken from the hub. For Ollama's model, name {ollama.full_name(manifest)}."
        )
    if model:
        from intel_spec.models.hub_gguf import open_on_hub

        return Source(text, open_on_hub(listing, model, needs), None, trusted, hub)
    listing.fetch(listing.find(_SMALL_FILES, nested=False), has_weights=False)
    folder = describe_bundle(listing.folder / hub.subfolder).target
    if listing.if_partial and not _is_whole(folder):
        raise listing.if_partial
    return _checked(Source(text, folder, listing.commit, trusted, hub, listing=listing))


def _find_on_disk(name: str, path: Path, hub: Hub) -> Source:
    if path.is_dir() and not hub.gguf_file:
        if hub.revision not in (None, "main"):
            raise UsageError(f"{path} is a folder, which has no revision. Drop the revision.")
        path /= hub.subfolder
        return _checked(Source(str(path), describe_bundle(path).target, None, hub=hub))
    if hub.gguf_file and path.is_dir():
        path = path / hub.subfolder / hub.gguf_file
        if not os.path.isfile(path):  # noqa: PTH113
            raise ModelError(f"{name} has no GGUF file {hub.gguf_file}. Check gguf_file.")
    elif not (path.is_file() and (path.suffix.lower() == ".gguf" or _BLOB.fullmatch(path.name))):
        raise ModelError(
            f"{path} is a file. Name the folder that holds the model, or a .gguf file."
        )
    from intel_spec.models.gguf.folder import folder_for  # --help must not wait for numpy

    return Source(name, folder_for(path), None, hub=hub)


def _find_on_hub(name: str, hub: Hub) -> tuple["Listing", str | None]:
    """Also gives the GGUF file that the name means, if it means one."""
    found = _ON_HUB.fullmatch(name)
    listing, tag = _list(found[1] if found else name, hub), found[2] if found else None
    if tag and hub.gguf_file:
        raise UsageError(f"Both gguf_file and the tag in {name} choose a file. Drop one.")
    files, wanted = listing.find(["*.gguf"]), hub.gguf_file or tag
    if not wanted and (not files or listing.find(_OTHER_WEIGHTS, nested=False)):
        return listing, None
    model = tags.choose_model(files, wanted)
    if not model and wanted == "latest":  # Ollama's word for no tag
        model = tags.choose_model(files, None)
    if not model:
        others = ", ".join(tags.list_models(files)[:_MOST_LISTED])
        cure = (
            f"Name one of its files, or a word of one: {others}." if others else "Check the name."
        )
        raise listing.if_partial or ModelError(
            f"{listing.name} has no GGUF file that matches {wanted or 'a model'}. {cure}"
        )
    return listing, model


def _find_in_ollama(name: str, manifest: Path, trusted: bool, hub: Hub) -> Source:
    folder, left_out = ollama.open_model(manifest, name)
    if left_out:
        _warn_once(f"Ollama's {name} runs without these: {', '.join(left_out)}.")
    elif _HUB_ID.fullmatch(name):
        _warn_once(f"The hub did not supply {name}, so Ollama's model of that name serves.")
    return Source(name, folder, None, trusted, hub)


@functools.cache
def _warn_once(message: str) -> None:
    """A command may look a name up several times."""
    logger.warning("%s", message)


def _checked(source: Source) -> Source:
    if not source.folder.is_exported and not (source.folder.path / "config.json").exists():
        raise ModelError(
            f"{source.name} holds no model: it has no config.json. "
            "Name a bundle, an OpenVINO export, a transformers checkpoint or a .gguf file."
        )
    return source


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
