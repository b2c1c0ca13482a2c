"""Finds what `intel-spec check` reports. It downloads no weights, and reads those that are here."""

import math
from dataclasses import replace
from functools import partial

from intel_spec.errors import IntelSpecError, ModelError
from intel_spec.export.base.soundness import check_stored
from intel_spec.export.planning.forecast import forecast_kernels
from intel_spec.export.planning.options import ExportOptions
from intel_spec.export.planning.plan import Part, plan_part
from intel_spec.hardware.memory import memory_limit
from intel_spec.hardware.profiles import KINDS
from intel_spec.models.head_folders import as_draft_of, find_built_in
from intel_spec.models.pairing import check_pair
from intel_spec.models.sources import SELF, Source, find_source
from intel_spec.models.storage.bundle import Json, open_bundle
from intel_spec.models.storage.contents import changed_files, damaged, holds_checkpoint, is_editable
from intel_spec.routing.choice import default_export_kind
from intel_spec.routing.info import read_info
from intel_spec.text.loading import has_tokenizer, load_tokenizer

_LOADING_FACTOR = 2  # the weights as they are stored, and as they are packed or merged
_GROUP_BYTES = 3  # of a scale and a zero point


def inspect_models(name: str, draft_name: str | None, trusted: bool, context: int) -> Json:
    """With no draft named, a bundle is judged with its own, and its checksums are verified."""
    find = partial(find_source, trusted=trusted, needs="header")
    target = find(name)
    sources = {"target": target}
    if draft_name is not None:
        is_self = draft_name == SELF
        sources["draft"] = target.as_own_draft() if is_self else find(draft_name)
    elif (own := target.open_folders()[1]) and not target.revision:
        sources["draft"] = replace(target, name=str(own.path), folder=own)
    found: Json = {"verdict": "usable", "reason": f"{target.name} can be a target or a draft."}
    found |= {"files": None, "memory": {}, "kernels": {}}
    try:
        if draft_name is None and target.folder.is_exported:
            found["files"] = _verify(target)
        if "draft" not in sources and (built_in := find_built_in(target, may_download=False)):
            sources["draft"] = built_in
        if "draft" in sources:
            verdict = check_pair(target, sources["draft"])
            sources["draft"] = as_draft_of(sources["draft"], target)
            found |= {"verdict": verdict.kind, "reason": verdict.reason}
        elif has_tokenizer(target.folder.path):
            load_tokenizer(target.folder.path, trusted)
        for role, part in _plan(sources).items():
            can_load = _can_load(part)
            if part.job and can_load and not part.source.folder.is_prequantized:
                part.job.check_tensors()
            elif can_load and read_info(part.source.folder).scheme:
                check_stored(part.source.folder, part.source.name)
            kernels, reason = forecast_kernels(part, can_load)
            found["memory"][role] = part.memory(context)
            found["kernels"][role] = {"kernels": kernels, "reason": reason}
    except IntelSpecError as error:
        found |= {"verdict": "unusable", "reason": str(error), "memory": {}, "kernels": {}}
    return found


def _plan(sources: dict[str, Source]) -> dict[str, Part]:
    kinds = {}
    for role, source in sources.items():
        planned = source.folder.record.get("device")
        kinds[role] = planned if planned in KINDS else default_export_kind(source.folder)
    target, draft = sources["target"], sources.get("draft")
    defaults = ExportOptions(
        target.name,
        draft.name if draft else None,
        device=kinds["target"],
        draft_device=kinds.get("draft"),
    )
    parts = {"target": plan_part(target, defaults.target_quantization, kinds["target"])}
    if draft:
        parts["draft"] = plan_part(draft, defaults.draft_quantization, kinds["draft"])
    return {role: _without_needless_export(part) for role, part in parts.items()}


def _without_needless_export(part: Part) -> Part:
    """On a CPU, a quantized file keeps its weights. A checkpoint's embeddings are mostly floats."""
    if part.kind == "cpu" and (folder := part.source.folder).is_quantized_gguf:
        size = 0 if part.source.head else folder.gguf_bytes  # a built-in head is in its target's
        return replace(part, job=None, facts=replace(part.facts, stored_bytes=size))
    if part.kind != "cpu" or not (scheme := read_info(part.source.folder).scheme):
        return part
    facts, group = part.facts, scheme.blocks[0][1] or math.inf
    each = (0.5 if scheme.bits[0] <= 4 else 1) + _GROUP_BYTES / group
    size = round(each * facts.layer_weights + 2 * facts.other_weights)
    return replace(part, job=None, facts=replace(facts, stored_bytes=size))


def _can_load(part: Part) -> bool:
    folder = part.source.folder
    is_here = folder.graph.with_suffix(".bin").exists() or holds_checkpoint(folder.path)
    fits = _LOADING_FACTOR * part.facts.stored_bytes < memory_limit()
    return is_here and fits and not part.source.revision


def _target_strays(manifest: Json) -> bool:
    match manifest["report"]:
        case {"agreement": {"target": {"suspect": True}}}:
            return True
    return False


def _verify(source: Source) -> str:
    if source.revision:
        return "not verified, since no weights are downloaded. Check a local copy."
    bundle = open_bundle(source.folder.path)
    folders = list(filter(None, (bundle.target, bundle.draft)))
    changed = [file for folder in folders for file in changed_files(folder)]
    if broken := [file for file in changed if not is_editable(file.name)]:
        raise damaged(broken)
    for folder in folders:
        check_stored(folder, str(folder.path))
    if bundle.manifest.get("report", {}).get("warnings") and _target_strays(bundle.manifest):
        raise ModelError(bundle.manifest["report"]["warnings"][0])
    if bundle.draft:
        bundle.draft.read_output_ids()
    if not all("checksums" in folder.record for folder in folders):
        return "not verified, since this export has no checksums. A new export has them."
    if changed:
        edited = ", ".join(file.relative_to(source.folder.path).as_posix() for file in changed)
        return f"the weights and graphs match their checksums. Edited or removed since: {edited}."
    return f"all {sum(len(each.record['checksums']) for each in folders)} match their checksums."
