"""Everything that can be checked about an export before the slow work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from intel_spec.environment import cache_root, require_full_install
from intel_spec.errors import UsageError
from intel_spec.export.base.quantization import Quantization
from intel_spec.export.base.resources import PROCESS_BYTES, check_resources
from intel_spec.export.conversion.facts import Facts, read_facts
from intel_spec.export.conversion.job import Job, spare_small_target
from intel_spec.export.direct.adapter import Adapter, PairedFolder
from intel_spec.export.planning.options import AUTO, METHODS, ExportOptions
from intel_spec.hardware.profiles import TORCH, backends_of
from intel_spec.models.families import describe_or_none
from intel_spec.models.families.pipo import MAKERS_PAD, config_entries
from intel_spec.models.head_folders import as_draft_of, find_built_in
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.feed_forward import Experts
from intel_spec.models.pairing import check_pair, unfit_reason
from intel_spec.models.readers.safetensors import has_safetensors
from intel_spec.models.sources import SELF, Source, find_source
from intel_spec.options import flag
from intel_spec.progress import say
from intel_spec.routing.choice import check_head_places, default_export_kind
from intel_spec.routing.info import read_info
from intel_spec.routing.objections import to_device
from intel_spec.text.loading import has_tokenizer, load_tokenizer
from intel_spec.text.prompts.dataset import Entry, read_dataset
from intel_spec.training.heads.design import plan_new_head

_SURGERY = ("prune_layers", "drop_layers", "heal_minutes", "heal_tokens")
# For each trained weight: itself, its gradient and two moments in float32, and the best so far.
_HEALING_BYTES = 20
_PIPO_BYTES = 12  # for each frozen weight in float32, with the updates and the activations
_STATE_BYTES = 3  # for each tapped number of an answer, with its share of the prompt's
_RUNNING_FACTOR = 1.25


@dataclass(frozen=True)
class Part:
    """The target or the draft of a plan."""

    source: Source
    facts: Facts
    job: Job | None  # None for a ready IR
    kind: str  # of its device

    @property
    def weight_bytes(self) -> int:
        return (
            self.facts.weight_bytes(self.job.quantization) if self.job else self.facts.stored_bytes
        )

    def memory(self, context: int) -> dict[str, int]:
        context = min(context, self.source.folder.context)
        return {
            "layers": self.facts.layers,
            "weight_bytes": self.weight_bytes,
            "context": context,
            "cache_bytes": context * self.facts.cache_bytes_per_token,
            "export_bytes": PROCESS_BYTES + round(self.job.needs(self.facts)[0]) if self.job else 0,
        }


@dataclass(frozen=True)
class Plan:
    """An export that has passed every check before the slow work."""

    options: ExportOptions
    target: Part
    draft: Part | None
    entries: list[Entry] | None
    translates: bool = False  # whether the draft has another tokenizer
    pipo_pad: int | None = None  # the token that will fill pairs, if PIPO is to be trained


def make_plan(options: ExportOptions, destination: Path) -> Plan:
    entries = read_dataset(options.dataset) if options.dataset and options.dataset != AUTO else None
    source = find_source(options.model, options.trust_remote_code)
    adapter = Adapter.find(options.adapter) if options.adapter else None
    source = adapter.applied_to(source) if adapter else source
    options, draft = _settle_devices(options, source), None
    surgery, (draft_source, translates) = options.given(*_SURGERY), _find_draft(options, source)
    if not draft_source:
        options.check_without_draft()
    options = _check_without_text(options, source, translates)
    if flags := options.calibrating_flags():
        require_full_install(flags[0], "nncf")
    if draft_source and draft_source.head:
        _check_for_head(options, source, draft_source.head)
    elif draft_source and (options.heals or options.depth != 0 or options.dropped_layers):
        if draft_source.folder.gguf_files:
            raise UsageError("A GGUF file cannot be pruned or healed. Name its checkpoint.")
        _check_prunable(draft_source)
        require_full_install("Pruning or healing a draft")
    named = options.given_quantization("") + options.given("adapter")
    pad = _plan_pipo(options, source) if options.train_pipo else None
    options = _without_report(options, "a PIPO model") if options.train_pipo else options
    quantization = options.target_quantization
    if not options.given_quantization(""):
        quantization = spare_small_target(source, quantization, options.kind())
    target = plan_part(source, quantization, options.kind(), named, options.exporter, adapter)
    if draft_source:
        named, kind = options.given_quantization("draft_") + surgery, options.kind("draft_")
        draft = plan_part(draft_source, options.draft_quantization, kind, named, options.exporter)
        _check_sizes(options, draft)
    if options.exporter and not (target.job or (draft and draft.job)):
        raise UsageError("Nothing here is converted, so --exporter has no use. Drop it.")
    if options.report and not has_tokenizer(source.folder.path):
        raise UsageError(f"{source.name} has no tokenizer. Copy it there, or add --no-report.")
    plan = Plan(options, target, draft, entries, translates, pad)
    _check_room(plan, destination)
    for part in target, draft:  # a broken draft should not wait for the target's conversion
        if part is draft and options.train_head:
            continue
        if part and part.job and not (part.job.is_done or part.source.folder.is_prequantized):
            part.job.check_tensors()
    return plan


def _find_draft(options: ExportOptions, target: Source) -> tuple[Source | None, bool]:
    """Also says whether it has another tokenizer."""
    if options.draft_model == SELF:
        check_pair(target, target)
        return target.as_own_draft(), False
    if options.draft_model:
        draft = find_source(options.draft_model, target.trusted, needs="text")
        translates = check_pair(target, draft).translates
        return as_draft_of(draft, target), translates
    if options.train_pipo:
        return None, False
    if options.train_head:
        if target.folder.is_exported:
            raise UsageError(
                f"{target.name} is exported, so no head can be trained for it. Name its checkpoint."
            )
        require_full_install("Training a head")
        return find_built_in(target) or plan_new_head(target, options.draft_vocab_size), False
    # A ready IR's head goes along with its files, and only the executor can roll a hybrid back.
    is_native = options.kind() == "cpu" and options.target_quantization.weight_format in (
        "int8",
        "int4",
    )
    return find_built_in(target) if is_native and not target.folder.is_exported else None, False


def _plan_pipo(options: ExportOptions, target: Source) -> int:
    """Gives the pad: the makers' for their backbone, and else a control token that has no use."""
    folder = target.folder
    is_plain = not (folder.is_exported or folder.gguf_files or folder.is_prequantized)
    if not (is_plain and has_tokenizer(folder.path)):
        raise UsageError(
            f"--train-pipo needs floats and a tokenizer. Name {target.name}'s original."
        )
    require_full_install("Training PIPO")
    tokenizer = load_tokenizer(folder.path, target.trusted)
    used = {*folder.eos_token_ids, *tokenizer.encode_turn("")}
    unused = [token for token in tokenizer.controls if token not in used]
    pad = MAKERS_PAD if MAKERS_PAD in tokenizer.controls else max(unused, default=None)
    if pad is None:
        raise UsageError(f"{target.name} has no spare control token to pad pairs. Add one.")
    additions = config_entries("linear", pad)
    paired = replace(target, folder=PairedFolder(folder.path, additions=additions))
    Job.plan(
        paired,
        options.target_quantization,
        options.kind(),
        backends_of(options.kind())[0],
        options.exporter,
    )
    target.download_weights()
    if not has_safetensors(folder.path):
        raise UsageError(f"--train-pipo needs safetensors. Save {target.name} in that format.")
    if flags := options.calibrating_flags():
        raise UsageError(f"{flags[0]} does not apply to a PIPO model. Drop it.")
    return pad


def _check_for_head(options: ExportOptions, target: Source, head: DraftHead) -> None:
    kinds = options.kind(), options.kind("draft_")
    check_head_places("The draft", *((kind, backends_of(kind)[0]) for kind in kinds))
    names = ["prune_layers", "drop_layers", *(f"draft_{name}" for name in METHODS)]
    if options.dataset:
        names.append("draft_ratio")
    if not options.train_head:
        names += "heal_minutes", "heal_tokens"
        if head.has_reduced_vocabulary:
            names.append("draft_vocab_size")
    elif head.parts(Experts):
        raise UsageError(
            f"The head of {target.name} has experts, and cannot be tuned. Drop --train-head."
        )
    if given := options.given(*names):
        raise UsageError(f"{flag(given[0])} does not apply to this {head.kind} head. Drop it.")


def _check_without_text(options: ExportOptions, target: Source, translates: bool) -> ExportOptions:
    """The target's own answers are in its tokens, and only a causal model writes any here."""
    info = read_info(target.folder)
    has_no_text = info.needs_executor or info.form == "encoder-decoder"
    model = f"a {info.form}" if info.needs_executor else "an encoder-decoder"
    if not (has_no_text or translates):
        return options
    names = [*_SURGERY, "draft_vocab_size", *(f"draft_{name}" for name in METHODS)]
    if has_no_text:
        names += [*METHODS, "quant_mode", "dataset", "train_head", "train_pipo"]
    elif options.dataset:
        names.append("draft_ratio")
    else:
        names.remove("drop_layers")
    if given := options.given(*names):
        kind = model if has_no_text else "a draft with another tokenizer"
        raise UsageError(f"{flag(given[0])} does not apply to {kind}. Drop it.")
    if not has_no_text:
        return options
    return replace(_without_report(options, model), prune_layers=0 if options.draft_model else None)


def _without_report(options: ExportOptions, model: str) -> ExportOptions:
    if options.full_report:
        raise UsageError(f"--full-report does not apply to {model}. Drop it.")
    if options.report:
        say(f"{model[0].upper()}{model[1:]} gets no report.")
    return replace(options, report=False)


def _check_prunable(draft: Source) -> None:
    if not (description := describe_or_none(draft.folder.config)):
        return
    shares = any(each.source is not None for each in description.attentions.values())
    if (
        shares
        or description.layer_inputs
        or "text_config" in draft.folder.config
        or draft.folder.is_prequantized
    ):
        raise UsageError(
            f"{draft.name} cannot be pruned or healed, since it is no plain stack of float layers. "
            "Add --prune-layers 0 for a whole copy at INT4, or name a smaller model of its family."
        )


def _settle_devices(options: ExportOptions, target: Source) -> ExportOptions:
    """A device that is named need not be here, since a bundle may be for another machine."""
    names = [
        name
        for name in ("device", "draft_device")
        if (getattr(options, name) or "").lower() == AUTO
    ]
    if not options.device or names:
        best = default_export_kind(target.folder)
        changes: dict[str, Any] = dict.fromkeys(
            names if options.device else ["device", *names], best
        )
        return replace(options, **changes)
    return options


def plan_part(
    source: Source,
    quantization: Quantization,
    kind: str,
    named: Sequence[str] = (),
    exporter: str | None = None,
    adapter: Adapter | None = None,
) -> Part:
    """`named` are the options given that would change the model."""
    backend = backends_of(kind)[0]
    if not source.folder.is_exported:
        job = Job.plan(source, quantization, kind, backend, exporter, adapter)
        return Part(source, read_facts(source), job, kind)
    if named:
        raise UsageError(
            f"{source.name} is already exported, so {flag(named[0])} cannot change it. "
            "Drop that, or name the original checkpoint."
        )
    if reason := unfit_reason(source):
        raise UsageError(reason)
    if source.folder.has_safetensors != (backend == TORCH):
        raise UsageError(
            f"{source.name} is exported for another backend than {kind}'s. Name its checkpoint."
        )
    if objection := to_device(kind, read_info(source.folder)):
        raise UsageError(objection)
    return Part(source, read_facts(source), None, kind)


def _check_sizes(options: ExportOptions, draft: Part) -> None:
    name, layers, dropped = draft.source.name, draft.facts.layers, options.dropped_layers
    if dropped and dropped[-1] >= layers:
        raise UsageError(f"{name} has no layer {dropped[-1]}. Name layers from 0 to {layers - 1}.")
    if max(len(dropped), options.depth or 0) >= layers:
        raise UsageError(f"{name} has only {layers} layers. Cut at most {layers - 1}.")
    if (options.draft_vocab_size or 0) > draft.facts.vocabulary:
        raise UsageError(
            f"--draft-vocab-size is above {name}'s {draft.facts.vocabulary} tokens. Lower it."
        )


def _check_room(plan: Plan, destination: Path) -> None:
    parts = [part for part in (plan.target, plan.draft) if part]
    weights = sum(part.weight_bytes for part in parts)
    memory, cached = {"Running the models": _RUNNING_FACTOR * weights}, 0.0
    for part in parts:
        if part.job and not part.job.is_done:
            memory[f"Converting {part.source.name}"], disk = part.job.needs(part.facts)
            cached += disk
    if plan.draft and (plan.options.depth != 0 or plan.options.dropped_layers):
        cached += plan.draft.facts.stored_bytes
    if plan.draft and plan.options.heals:
        facts = plan.draft.facts
        weights += 4 * (facts.layer_weights + facts.other_weights)  # the bundle keeps its floats
        memory["Healing the draft"] = _HEALING_BYTES * facts.layer_weights + 4 * facts.other_weights
        cached += 2 * memory["Healing the draft"]  # its saved state, and the next one
    if plan.draft and (head := plan.draft.source.head) and plan.options.train_head:
        memory["Healing the draft"] += 4 * 2 * head.vocabulary * head.width  # the target's edges
        cached += _STATE_BYTES * head.state_width * (plan.options.heal_tokens or 0)
    if plan.options.train_pipo:
        facts = plan.target.facts
        memory["Training PIPO"] = _PIPO_BYTES * (facts.layer_weights + facts.other_weights)
        cached += memory["Training PIPO"]  # its saved state, and the floats that it merges into
    check_resources(
        memory, {cache_root(): cached, destination: weights}, plan.options.resource_check
    )
