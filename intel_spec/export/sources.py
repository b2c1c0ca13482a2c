"""Finds a model by its hub id or folder. Weights are downloaded only when they are needed."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from tqdm import tqdm

from intel_spec.bundle import DRAFT_FOLDER, GRAPH, ModelFolder, describe_bundle
from intel_spec.errors import ModelError, UsageError, summarize

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", GRAPH]
_EXPORTED_FILES = ["openvino_*", f"{DRAFT_FOLDER}/*"]
_CHECKPOINT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


@dataclass(frozen=True)
class Source:
    name: str
    folder: ModelFolder
    revision: str | None  # the hub's commit; None for a local folder
    trusted: bool = False  # whether its own code may run

    def download_weights(self) -> None:
        path = self.folder.path
        if self.folder.is_exported:
            self._download([*_EXPORTED_FILES, *self.folder.record.get("files", ())])
            return
        for pattern in _CHECKPOINT_FILES:
            self._download([pattern])
            if any(path.glob(pattern)):
                return
        raise ModelError(
            f"{self.name} has no weights. Name a model with model.safetensors or {GRAPH}."
        )

    def open_folders(self) -> tuple[ModelFolder, ModelFolder | None]:
        """The model, and the draft that a bundle holds beside it."""
        return self.folder, describe_bundle(
            self.folder.path
        ).draft if self.folder.is_exported else None

    def as_own_draft(self) -> "Source":
        if self.folder.is_exported:
            raise UsageError(
                f"{self.name} is already exported, so no draft can be made from it. "
                "Name its checkpoint as the target or as the draft."
            )
        return self

    def fingerprint(self) -> str:
        """Changes when the model does."""
        if self.revision:
            return self.revision
        files = sorted(file for file in self.folder.path.iterdir() if file.is_file())
        facts = [
            (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files
        ]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _download(self, patterns: list[str]) -> None:
        if self.revision:
            _snapshot(self.name, self.revision, patterns)


def find_source(name: str | os.PathLike[str], trusted: bool = False) -> Source:
    if not os.fspath(name).strip():
        raise ModelError("The model's name is empty. Give a hub id or a folder.")
    path = Path(name).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        source = Source(str(path), describe_bundle(path).target, None, trusted)
    elif os.path.exists(path):  # noqa: PTH110
        raise ModelError(f"{path} is a file. Name the folder that holds the model.")
    else:
        path = _snapshot(
            os.fspath(name), None, _SMALL_FILES, ignore_patterns=["*/*"], tqdm_class=_NoBar
        )
        source = Source(os.fspath(name), describe_bundle(path).target, path.name, trusted)
    if not source.folder.is_exported and not (path / "config.json").exists():
        raise ModelError(
            f"{source.name} holds no model: it has no config.json. "
            "Name a bundle, an OpenVINO export or a transformers checkpoint."
        )
    return source


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # for the hub's own bars
        options["disable"] = True
        super().__init__(*arguments, **options)


def _snapshot(name: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, **options))
    except HFValidationError:
        raise ModelError(
            f"There is no folder {name}, and it is no hub id. Check the name."
        ) from None
    except GatedRepoError:
        raise ModelError(
            f"{name} is gated. Accept its licence on its hub page, then run `hf auth login`."
        ) from None
    except RepositoryNotFoundError:
        raise ModelError(
            f"There is no folder or hub model named {name}. "
            "Check the name; for a private model, run `hf auth login`."
        ) from None
    except LocalEntryNotFoundError as error:
        raise ModelError(
            f"There is no folder {name}, and the hub did not supply it "
            f"({summarize(error.__cause__ or error)}). Check the name and the connection."
        ) from error
    except Exception as error:  # the hub's HTTP client has errors of its own
        raise ModelError(
            f"Cannot download {name} ({summarize(error)}). "
            "Check the name, the connection and the free disk space."
        ) from error
