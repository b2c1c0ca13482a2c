"""Exports a target and its draft into a bundle."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from intel_spec.errors import ModelError, UsageError, was_interrupted
from intel_spec.export.base.cache import library_versions
from intel_spec.export.maker import Made, Maker
from intel_spec.export.planning.options import ExportOptions
from intel_spec.export.planning.plan import make_plan
from intel_spec.export.planning.recipes import resolve_options
from intel_spec.export.report import make_report
from intel_spec.export.report_text import describe_agreement, format_report
from intel_spec.export.static_plan import plan_device, warm_up_on_gaudi
from intel_spec.models.storage.bundle import (
    DRAFT_FOLDER,
    MANIFEST,
    OUTPUT_IDS,
    TRAINED_FOLDER,
    Json,
    ModelFolder,
    open_bundle,
    write_manifest,
)
from intel_spec.models.storage.contents import (
    check_copy,
    copy_files,
    describe_files,
    exported_files,
    model_files,
    yield_to_owner,
)
from intel_spec.models.storage.staging import is_vacant, recover, staged
from intel_spec.models.storage.writing import writing
from intel_spec.progress import quiet, say, stage


@quiet()
def export_bundle(output: str | os.PathLike[str], **options: Any) -> Path:
    """Does what `intel-spec export` does, and returns the bundle's folder.

    The options are that command's flags with underscores: `model`, `draft_model`, `recipe`, ...
    """
    chosen, destination = (
        resolve_options(options),
        Path(os.path.realpath(Path(output).expanduser())),
    )
    with writing(destination):
        recover(destination)
        _check_destination(destination, chosen)
    plan = make_plan(chosen, destination)
    maker, is_interrupted = Maker(plan), False
    with staged(destination) as folder:
        made = {"target": maker.target}
        manifest: Json = {"target": _place(maker.target, folder, None)}
        if plan.draft:
            made["draft"] = maker.make_draft(plan.draft)
            output_ids = maker.output_ids(plan.draft) or made["draft"].folder.read_output_ids()
            manifest["draft"] = _place(made["draft"], folder / DRAFT_FOLDER, output_ids)
            if head := plan.draft.source.head:
                manifest["draft"]["head"] = head.kind
            manifest["draft"] = (
                ModelFolder(folder, manifest["draft"]).as_draft(plan.translates).record
            )
        for role, part in ("target", plan.target), ("draft", plan.draft):
            if part:
                path = folder / DRAFT_FOLDER if role == "draft" else folder
                manifest[role] |= plan_device(ModelFolder(path), part.kind, plan.options)
        kept = _keep_trained(made.get("draft", maker.target), folder, destination)
        manifest["libraries"] = library_versions()
        if plan.options.report:
            write_manifest(folder, manifest)
            try:
                manifest["report"] = _report(maker, made, folder, plan.options)
            except BaseException as error:
                if not (is_interrupted := was_interrupted(error)):
                    raise
            (folder / MANIFEST).unlink()
        del maker  # it may have loaded a ready target from the destination itself
        _check_destination(destination, chosen)  # it may have appeared in the meantime
        yield_to_owner(folder, destination, exported_files(destination))
        for role, path in ("target", folder), ("draft", folder / DRAFT_FOLDER):
            if role in manifest:
                sums = manifest[role]["checksums"]
                manifest[role]["checksums"] = {n: sums[n] for n in sums if (path / n).exists()}
        write_manifest(folder, manifest)
    if kept:
        say(f"The trained weights are in {destination / kept}.")
    if is_interrupted:
        say(f"The bundle is in {destination}, without its report.")
        raise KeyboardInterrupt
    warm_up_on_gaudi(open_bundle(destination), chosen.trust_remote_code)
    return destination


def _place(made: Made, folder: Path, output_ids: list[int] | None) -> Json:
    copy_files(model_files(made.folder) - {OUTPUT_IDS}, made.folder.path, folder)
    if output_ids:
        ModelFolder(folder).write_output_ids(output_ids)
    files = describe_files(folder)
    try:
        check_copy(made.folder, files["checksums"])
    except ModelError:
        if made.job:  # or the next export would copy it from the cache again
            shutil.rmtree(made.folder.path, ignore_errors=True)
        raise
    return made.record | files


def _keep_trained(made: Made, folder: Path, destination: Path) -> Path | None:
    """No manifest lists these files, so no later export removes them."""
    if not made.trained:
        return None
    files = describe_files(made.trained)["checksums"]
    # Runs with the same settings share a name in the cache, and may differ in their weights.
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:12]
    kept = Path(TRAINED_FOLDER, digest)
    lacking = (name for name in files if not os.path.lexists(destination / kept / name))
    copy_files(lacking, made.trained, folder / kept)
    return kept


def _report(maker: Maker, made: dict[str, Made], folder: Path, options: ExportOptions) -> Json:
    jobs = {role: each.job for role, each in made.items() if each.job and each.job.is_comparable}
    if (draft := open_bundle(folder).draft) and draft.is_translated:
        say("The report leaves out a draft with another tokenizer. `intel-spec bench` measures it.")
        jobs.pop("draft", None)
    with stage("Measuring the bundle"):
        report = make_report(open_bundle(folder), jobs, maker.corpus, options)
    say(format_report(report))
    for role, agreement in report["agreement"].items():
        if agreement["suspect"]:  # or the next export would copy it again
            shutil.rmtree(made[role].folder.path, ignore_errors=True)
    if (agreement := report["agreement"].get("target")) and agreement["suspect"]:
        raise ModelError(
            f"The exported target strays far from {options.model} "
            f"({describe_agreement(agreement)}), so it is not kept. Export it again, at a higher "
            "precision if this repeats. With --no-report it is kept unmeasured."
        )
    return report


def _is_trained(name: str, destination: Path) -> bool:
    return Path(name).resolve().parent == destination / TRAINED_FOLDER


def _check_destination(destination: Path, options: ExportOptions) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise UsageError(f"{destination} is a file. Name a folder for the bundle.")
    if Path.cwd().resolve().is_relative_to(destination):
        raise UsageError(f"{destination} holds the current folder. Name a new folder inside it.")
    if is_vacant(destination):
        return
    if not exported_files(destination):
        raise UsageError(
            f"{destination} already exists and holds other files than an export, which even "
            "--overwrite does not replace. Choose another folder."
        )
    if not options.overwrite:
        raise UsageError(
            f"{destination} already exists. Add --overwrite, or choose another folder."
        )
    for name in filter(None, (options.model, options.draft_model, options.dataset)):
        inside = os.path.exists(name) and Path(name).resolve().is_relative_to(destination)  # noqa: PTH110
        # An export is copied over first, and trained weights stay where they are.
        if inside and not (ModelFolder(Path(name)).is_exported or _is_trained(name, destination)):
            raise UsageError(f"{destination} holds the source {name}. Choose another folder.")
