"""Everything that can be checked about an export before the slow work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from intel_spec.errors import UsageError
from intel_spec.export.cache import cache_root
from intel_spec.export.dataset import Entry, read_dataset
from intel_spec.export.facts import Facts, read_facts
from intel_spec.export.job import Job
from intel_spec.export.options import AUTO, SELF, ExportOptions, Quantization, flag
from intel_spec.export.pairing import check_pair, unfit_reason
from intel_spec.export.resources import PROCESS_BYTES, check_resources
from intel_spec.export.sources import Source, find_source
from intel_spec.text.tokenizer import has_tokenizer

_SURGERY = ("prune_layers", "drop_layers", "heal_minutes", "heal_tokens")
# For each trained weight: itself, its gradient and two moments in float32, and the best so far.
_HEALING_BYTES = 20
_RUNNING_FACTOR = 1.25


@dataclass(frozen=True)
class Part:
    source: Source
    facts: Facts
    job: Job | None  # None for a ready IR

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
    options: ExportOptions
    target: Part
    draft: Part | None
    entries: list[Entry] | None


def make_plan(options: ExportOptions, destination: Path) -> Plan:
    entries = read_dataset(options.dataset) if options.dataset and options.dataset != AUTO else None
    source = find_source(options.model, options.trust_remote_code)
    draft = None
    if options.draft_model == SELF:
        draft_source = source.as_own_draft()
    elif options.draft_model:
        check_pair(source, draft_source := find_source(options.draft_model, source.trusted))
    target = plan_part(source, options.target_quantization, options.given_quantization(""))
    if options.draft_model:
        named = options.given_quantization("draft_") + options.given(*_SURGERY)
        draft = plan_part(draft_source, options.draft_quantization, named)
        _check_sizes(options, draft)
    if options.report and not has_tokenizer(source.folder.path):
        raise UsageError(f"{source.name} has no tokenizer. Copy it there, or add --no-report.")
    plan = Plan(options, target, draft, entries)
    _check_room(plan, destination)
    return plan


def plan_part(source: Source, quantization: Quantization, named: Sequence[str] = ()) -> Part:
    """`named` are the options given that would change the model."""
    if not source.folder.is_exported:
        job = Job.plan(source, quantization)
        return Part(source, read_facts(source), job)
    if named:
        raise UsageError(
            f"{source.name} is already exported, so {flag(named[0])} cannot change it. "
            "Drop that, or name the original checkpoint."
        )
    if reason := unfit_reason(source):
        raise UsageError(reason)
    return Part(source, read_facts(source), None)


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
        if part.job and plan.options.report:
            memory[f"Comparing with {part.source.name}"] = part.facts.stored_bytes
    if plan.draft and (plan.options.depth != 0 or plan.options.dropped_layers):
        cached += plan.draft.facts.stored_bytes
    if plan.draft and plan.options.heals:
        facts = plan.draft.facts
        memory["Healing the draft"] = _HEALING_BYTES * facts.layer_weights + 4 * facts.other_weights
        cached += 2 * memory["Healing the draft"]  # its saved state, and the next one
    check_resources(
        memory, {cache_root(): cached, destination: weights}, plan.options.resource_check
    )
