"""Writes a loaded model's files as a bundle."""

import copy
import shutil
import tempfile
from pathlib import Path

from transformers import GenerationConfig

from intel_spec.bundle import DRAFT_FOLDER, MANIFEST, Json, ModelFolder, file_sizes, write_manifest
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.export.job import library_versions


def save_bundle(
    destination: Path, target: ModelFolder, draft: ModelFolder | None, defaults: GenerationConfig
) -> None:
    """Every file is whole before any is replaced, and the manifest comes last."""
    if destination.exists() and not destination.is_dir():
        raise UsageError(f"{destination} is a file. Name a folder.")
    try:
        destination.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=destination) as work:
            _write(Path(work), destination, target, draft, defaults)
            files = [file for file in Path(work).rglob("*") if file.is_file()]
            for file in sorted(files, key=lambda file: file.name == MANIFEST):
                place = destination / file.relative_to(work)
                place.parent.mkdir(exist_ok=True)
                file.replace(place)
    except OSError as error:
        raise ModelError(
            f"Cannot write {destination} ({summarize(error)}). "
            "Check its permissions and the free disk space."
        ) from error


def _write(
    work: Path,
    destination: Path,
    target: ModelFolder,
    draft: ModelFolder | None,
    defaults: GenerationConfig,
) -> None:
    manifest: Json = {"libraries": library_versions()}
    for role, folder, part in ("target", target, "."), ("draft", draft, DRAFT_FOLDER):
        if folder:
            (work / part).mkdir(exist_ok=True)
            for file in folder.path.iterdir():
                if file.is_file() and file.name != MANIFEST and _is_due(file, destination / part):
                    shutil.copyfile(file, work / part / file.name)
            manifest[role] = folder.record | {"files": file_sizes(folder.path)}
    copy.deepcopy(defaults).to_json_file(work / "generation_config.json")
    write_manifest(work, manifest)


def _is_due(file: Path, folder: Path) -> bool:
    """Not onto itself, nor over a tokenizer that the caller has just saved there."""
    place = folder / file.name
    if not place.exists():
        return True
    is_tokenizers = file.name.startswith(("tokenizer", "chat_template", "special_tokens", "added_"))
    return not place.samefile(file) and not (is_tokenizers and not ModelFolder(folder).is_exported)
