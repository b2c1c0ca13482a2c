"""From the names that a user gives to an exported target and draft."""

import logging
import os

from transformers import GenerationConfig

from intel_spec.bundle import Bundle, ModelFolder, open_bundle
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.export.job import Job
from intel_spec.export.options import SELF, ExportOptions, Quantization
from intel_spec.export.pairing import check_pair
from intel_spec.export.sources import Source, find_source

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]


def find_models(
    name: Name, draft_name: Name | None, weight_format: str | None, trust_remote_code: bool
) -> tuple[ModelFolder, ModelFolder | None]:
    """The exported target and draft. Checkpoints are exported on first use."""
    target, draft = find_source(name, trust_remote_code), None
    options = ExportOptions(model=target.name, weight_format=weight_format)
    if draft_name == SELF:
        draft = target.as_own_draft()
    elif draft_name is not None:
        check_pair(target, draft := find_source(draft_name, trust_remote_code))

    bundle = _exported(target, options.target_quantization)
    held = (bundle.manifest.get("target", {}).get("quantization") or {}).get("weight_format")
    if weight_format not in (None, held):
        raise UsageError(
            f"{target.name} is already exported, so it cannot become {weight_format}. "
            "Drop the weight format, or name the original checkpoint."
        )
    for warning in bundle.manifest.get("report", {}).get("warnings", []):
        logger.warning("%s", warning)
    return bundle.target, _exported(
        draft, options.draft_quantization
    ).target if draft else bundle.draft


def read_generation_config(folder: ModelFolder) -> GenerationConfig:
    try:
        return GenerationConfig.from_dict(folder.generation_config)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"{folder.path}'s generation config is not valid ({summarize(error)}). Correct it."
        ) from error


def _exported(source: Source, quantization: Quantization) -> Bundle:
    if not source.folder.is_exported:
        return Job.plan(source, quantization).export_alone()
    source.download_weights()
    return open_bundle(source.folder.path)
