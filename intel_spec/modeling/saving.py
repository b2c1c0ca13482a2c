"""Writes a loaded model's files as a bundle."""

import json
import os
from pathlib import Path

from transformers import GenerationConfig

from intel_spec.errors import UsageError
from intel_spec.export.base.cache import library_versions
from intel_spec.modeling.generation.settings import read_generation_config
from intel_spec.models.storage import contents
from intel_spec.models.storage.bundle import (
    DRAFT_FOLDER,
    Json,
    ModelFolder,
    file_sizes,
    write_manifest,
)
from intel_spec.models.storage.contents import GENERATION_CONFIG, TOKENIZER_FILES, names_in
from intel_spec.models.storage.staging import staged
from intel_spec.models.storage.writing import writing
from intel_spec.text.byte_tokens import differing_ids
from intel_spec.text.loading import has_tokenizer, load_tokenizer


def save_bundle(
    destination: Path, target: ModelFolder, draft: ModelFolder | None, defaults: GenerationConfig
) -> None:
    """Replaces an earlier export in the folder, and no other file."""
    destination = Path(os.path.realpath(destination))
    with writing(destination):
        if destination.exists() and not destination.is_dir():
            raise UsageError(f"{destination} is a file. Name a folder.")
    models = {"target": (target, Path())} | (
        {"draft": (draft, Path(DRAFT_FOLDER))} if draft else {}
    )
    # Inside, since the folder may be a mounted volume, or the only one that the caller can write.
    with staged(destination, _replaceable, inside=True) as new:
        replaceable = _replaceable(destination)
        staying = {
            role: _copy(folder, new, destination, part, replaceable)
            for role, (folder, part) in models.items()
        }
        _write_defaults(target, defaults, new / GENERATION_CONFIG)
        contents.yield_to_owner(new, destination, replaceable)
        manifest: Json = {"libraries": library_versions()}
        for role, (folder, part) in models.items():
            files = contents.describe_files(new / part)
            sums = {name: contents.checksum(folder.path / name) for name in staying[role]}
            sums |= files["checksums"]
            contents.check_copy(folder, sums)
            sizes = {name: size for name, size in file_sizes(folder.path).items() if name in sums}
            manifest[role] = folder.record | {"files": sizes, "checksums": sums}
        write_manifest(new, manifest)


def _replaceable(destination: Path) -> set[str]:
    """An export's files, and a config that transformers has saved there with no model."""
    names = contents.exported_files(destination)
    if not contents.holds_checkpoint(destination):
        configs = names_in(destination, ("config.json", GENERATION_CONFIG))
        names |= {n for n in configs if b'"transformers_version"' in (destination / n).read_bytes()}
    return names


def _copy(
    folder: ModelFolder, new: Path, destination: Path, part: Path, replaceable: set[str]
) -> set[str]:
    """Returns the files that need no copy, because the model was loaded from that very place."""
    names, place = contents.model_files(folder), destination / part
    ours = {name for name in names if (part / name).as_posix() in replaceable}
    if place.is_dir() and place.samefile(folder.path):
        return ours | set(folder.record.get("files", ()))
    if names_in(place, ["tokenizer*.json"]) and not ours & names_in(place, ["tokenizer*.json"]):
        # The caller has saved a tokenizer there. Beside an earlier export, it may be that model's.
        is_doubtful = contents.exported_files(destination) and has_tokenizer(folder.path)
        if is_doubtful and differing_ids(load_tokenizer(place), load_tokenizer(folder.path)):
            raise contents.in_the_way(min(place.glob("tokenizer*.json")))
        names -= names_in(folder.path, TOKENIZER_FILES)
    contents.copy_files(names, folder.path, new / part)
    return set()


def _write_defaults(target: ModelFolder, defaults: GenerationConfig, file: Path) -> None:
    """The model's own file stays as it is, but for what the caller has changed."""
    loaded, now = (
        json.loads(config.to_json_string(use_diff=False))
        for config in (read_generation_config(target), defaults)
    )
    if changes := {name: value for name, value in now.items() if value != loaded.get(name)}:
        entries = target.generation_config | changes
        entries = {name: value for name, value in entries.items() if value is not None}
        file.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")
