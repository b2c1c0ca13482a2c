"""Exports a target and its draft into a bundle."""

import os
from pathlib import Path
from typing import Any

from intel_spec.bundle import DRAFT_FOLDER, Json, ModelFolder, write_manifest
from intel_spec.errors import UsageError
from intel_spec.export.job import Job, library_versions
from intel_spec.export.options import ExportOptions
from intel_spec.export.pairing import check_pair
from intel_spec.export.sources import find_source
from intel_spec.export.staging import staged


def export_bundle(output: str | os.PathLike[str], **options: Any) -> Path:
    """Does what `intel-spec export` does, and returns the bundle's folder.

    The options are that command's flags with underscores: `model`, `draft_model`, and so on.
    """
    chosen = ExportOptions.from_mapping(
        {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    )
    destination = Path(output).expanduser().resolve()
    _check_destination(destination, chosen)
    trusted = chosen.trust_remote_code
    target = Job.plan(find_source(chosen.model), chosen.target_quantization, trusted)
    draft = None
    if chosen.draft_model:
        draft = Job.plan(find_source(chosen.draft_model), chosen.draft_quantization, trusted)
        check_pair(target.source, draft.source, trusted)

    with staged(destination) as folder:
        manifest: Json = {"target": target.run(folder)}
        if draft:
            manifest["draft"] = draft.run(folder / DRAFT_FOLDER)
        write_manifest(folder, manifest | {"libraries": library_versions()})
        _check_destination(destination, chosen)  # it may have appeared in the meantime
    return destination


def _check_destination(destination: Path, options: ExportOptions) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise UsageError(f"{destination} is a file. Name a folder for the bundle.")
    if Path.cwd().resolve().is_relative_to(destination):
        raise UsageError(f"{destination} holds the current folder. Name a new folder inside it.")
    if not any(destination.iterdir()):
        return
    if not ModelFolder(destination).is_exported:
        raise UsageError(
            f"{destination} already exists and holds other files than an export, which even "
            "--overwrite does not replace. Choose another folder."
        )
    if not options.overwrite:
        raise UsageError(
            f"{destination} already exists. Add --overwrite, or choose another folder."
        )
    for name in options.model, options.draft_model:
        if name and Path(name).resolve().is_relative_to(destination) and Path(name).exists():
            raise UsageError(f"{destination} holds the source {name}. Choose another folder.")
