"""From the names that a user gives to a target and a draft on their devices."""

import os
from dataclasses import dataclass

import numpy as np
from transformers import GenerationConfig

from intel_spec.backends.dispatch import Placement, load_runner
from intel_spec.backends.engine import Engine
from intel_spec.bundle import Bundle, ModelFolder, open_bundle, read_json
from intel_spec.decoding.runner import Runner
from intel_spec.drafting.model import ModelDrafter
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.export.cache import export_once
from intel_spec.export.job import Job
from intel_spec.export.options import ExportOptions, Quantization
from intel_spec.export.pairing import check_pair
from intel_spec.export.sources import Source, find_source

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class LoadedModel:
    folder: ModelFolder
    runner: Runner
    engine: Engine

    @classmethod
    def load(cls, folder: ModelFolder, placement: Placement) -> "LoadedModel":
        return cls(folder, *load_runner(folder, placement))

    def drafter_for(self, target: "LoadedModel") -> ModelDrafter:
        shared = min(self.runner.limits.vocabulary, target.runner.limits.vocabulary)
        return ModelDrafter(self.runner, np.arange(shared))


def find_models(
    name: Name, draft_name: Name | None, weight_format: str | None, trust_remote_code: bool
) -> tuple[ModelFolder, ModelFolder | None]:
    """The exported target and draft. Checkpoints are exported on first use."""
    target = find_source(name)
    options = ExportOptions(model=target.name, weight_format=weight_format)
    draft = None if draft_name is None else find_source(draft_name)
    if draft:
        check_pair(target, draft, trust_remote_code)

    bundle = _exported(target, options.target_quantization, trust_remote_code)
    held = bundle.manifest.get("target", {}).get("quantization", {}).get("weight_format")
    if weight_format not in (None, held):
        raise UsageError(
            f"{target.name} is already exported, so it cannot become {weight_format}. "
            "Drop the weight format, or name the original checkpoint."
        )
    if draft:
        return bundle.target, _exported(draft, options.draft_quantization, trust_remote_code).target
    return bundle.target, bundle.draft


def read_generation_config(folder: ModelFolder) -> GenerationConfig:
    file = folder.path / "generation_config.json"
    tokens = ("bos_token_id", "eos_token_id", "pad_token_id")
    entries = read_json(file) if file.exists() else {k: folder.config.get(k) for k in tokens}
    try:
        return GenerationConfig.from_dict(entries)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{file} is not valid ({summarize(error)}). Correct it.") from error


def _exported(source: Source, quantization: Quantization, trust_remote_code: bool) -> Bundle:
    if not source.folder.is_exported:
        return export_once(Job.plan(source, quantization, trust_remote_code))
    source.download_weights()
    return open_bundle(source.folder.path)
