"""Makes the two models of a plan, each in the cache."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.export.base.quantization import Quantization
from intel_spec.export.base.soundness import check_stored
from intel_spec.export.conversion.job import Job
from intel_spec.export.planning.plan import Part, Plan
from intel_spec.export.writing.corpus import Corpus
from intel_spec.export.writing.trial import load_for_measuring
from intel_spec.models.storage.bundle import Bundle, Json, ModelFolder, open_bundle
from intel_spec.training.estimate import measure_costs
from intel_spec.training.head import likeliest_tokens
from intel_spec.training.lessons import DEFAULT_LOSS, Healing


@dataclass(frozen=True)
class Made:
    """An exported model in the cache, with its entry for the manifest."""

    folder: ModelFolder
    record: Json  # its entry for the manifest
    job: Job | None  # what has converted it; None for a ready IR
    trained: Path | None = None  # the checkpoint that training has left in the cache


class Maker:
    """Makes a plan's target and its draft, each when it is first needed."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._options = plan.options

    @functools.cached_property
    def target(self) -> Made:
        part = self._plan.target
        if not part.job:
            return _ready(part)
        job = part.job
        if (pad := self._plan.pipo_pad) is not None:
            return self._paired(job, pad)
        if self._options.calibrates(job.quantization):
            # A plain INT8 export writes the text for its own betterment.
            writer = _converted(replace(job, quantization=Quantization("int8")))
            job = job.calibrated(self._corpus_of(writer), self._options.num_samples)
        return _converted(job)

    @functools.cached_property
    def corpus(self) -> Corpus:
        return self._corpus_of(self.target)

    def make_draft(self, part: Part) -> Made:
        if not part.job:
            return _ready(part)
        options, source = self._options, part.source
        notes: Json = {"source": source.name, "revision": source.revision}
        if layers := self._layers_to_cut(part, part.job):
            from intel_spec.export.surgery import prune  # only these steps need torch

            source = prune(source, layers)
        notes["dropped_layers"] = layers
        healing = self._healing
        if options.train_head:
            from intel_spec.export.head_training import train_head

            source, notes["healing"] = train_head(
                source, self._plan.target.source, self.corpus, healing
            )
        elif options.heals:
            from intel_spec.export.surgery import distil

            source, notes["healing"] = distil(source, self.corpus, healing)
        job = replace(part.job, source=source)
        if self._options.calibrates(job.quantization):
            job = job.calibrated(self.corpus, options.num_samples)
        made = _converted(job)
        trained = source.folder.path if "healing" in notes else None
        return replace(made, record=made.record | notes, trained=trained)

    def output_ids(self, part: Part) -> list[int] | None:
        count = self._options.draft_vocab_size
        vocabulary = min(part.facts.vocabulary, self._plan.target.facts.vocabulary)
        is_reduced = part.source.head and part.source.head.has_reduced_vocabulary
        if not count or count == part.facts.vocabulary or is_reduced:
            return None
        samples = self.corpus.calibration(self._options.num_samples)
        return likeliest_tokens(samples, count, vocabulary, self.target.folder.eos_token_ids)

    @property
    def _healing(self) -> Healing:
        options = self._options
        return Healing(options.heal_loss or DEFAULT_LOSS, options.heal_minutes, options.heal_tokens)

    def _paired(self, job: Job, pad: int) -> Made:
        from intel_spec.export.pipo_training import train_pipo

        corpus = self._corpus_of(_converted(replace(job, quantization=Quantization("int8"))))
        adapter, outcome = train_pipo(job.source, pad, corpus, self._healing)
        made = _converted(replace(job, source=adapter.applied_to(job.source), adapter=adapter))
        record = made.record | {"adapter": "trained here", "healing": outcome}
        return replace(made, record=record, trained=adapter.folder)

    def _corpus_of(self, writer: Made) -> Corpus:
        plan = self._plan
        context = min(part.source.folder.context for part in (plan.target, plan.draft) if part)
        context = min(context, self._options.max_context or context)
        trusted = self._options.trust_remote_code
        head = plan.draft.source.head if plan.draft and self._options.train_head else None
        taps = head.taps if head else ()
        return Corpus(writer.folder, writer.record["key"], plan.entries, context, trusted, taps)

    def _layers_to_cut(self, part: Part, job: Job) -> list[int]:
        options = self._options
        if options.depth == 0:
            return options.dropped_layers
        from intel_spec.training.depth import choose_block, choose_by_speed

        if options.depth:
            return choose_block(
                part.source, options.depth, self.corpus.calibration(options.num_samples)
            )
        held_out, calibration = self.corpus.held_out(), self.corpus.calibration(options.num_samples)
        facts = part.facts
        if options.draft_vocab_size:
            kept = facts.head_weights * options.draft_vocab_size // facts.vocabulary
            facts = replace(facts, head_weights=kept)
        costs, whole_share = self._costs_of(job), part.facts.layer_share(job.quantization)
        share = facts.layer_share(job.quantization)
        costs[1] = costs[1].scaled(whole_share / share)
        return choose_by_speed(part.source, calibration, held_out, costs, share, options.heals)

    def _costs_of(self, job: Job) -> list[CostCurve]:
        """Calibration does not change a step's cost, so the draft goes without it here."""
        plain = replace(job.quantization, awq=False, scale_estimation=False, gptq=False)
        folders = self.target.folder, _converted(replace(job, quantization=plain)).folder
        target, draft = (
            load_for_measuring(folder, trusted=job.source.trusted).runner for folder in folders
        )
        return measure_costs(target, draft, self.corpus.held_out()[0])


def _converted(job: Job) -> Made:
    bundle = job.export()
    return Made(bundle.target, bundle.manifest["target"], job)


def _ready(part: Part) -> Made:
    source = part.source
    source.download_weights()
    bundle: Bundle = open_bundle(source.folder.path)
    check_stored(bundle.target, source.name)
    record = {"source": source.name, "revision": source.revision, "key": source.fingerprint()}
    return Made(
        bundle.target, record | {"quantization": None} | bundle.manifest.get("target", {}), None
    )
