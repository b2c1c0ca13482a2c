"""Exports a model that was named for loading and is not ready. A bundle never needs this."""

from typing import Any

from intel_spec.environment import require_full_install
from intel_spec.export.base.quantization import default_quantization
from intel_spec.export.conversion.job import Job, spare_small_target
from intel_spec.hardware.profiles import OPENVINO
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.progress import quiet
from intel_spec.routing.placement import Placement


@quiet()
def export_for(source: Source, placement: Placement) -> ModelFolder:
    return _plan_job(source, placement).export_alone().target


@quiet()
def requantize(source: Source, config: Any) -> ModelFolder:
    require_full_install("quantization_config", "optimum")
    from intel_spec.export.conversion import requantize

    return requantize.requantize(source, config)


def make_loadable(source: Source, placement: Placement) -> ModelFolder:
    """The torch backend runs a whole model's checkpoint as it is."""
    if placement.backend == OPENVINO or source.head:
        return export_for(source, placement)
    _plan_job(source, placement)  # which refuses what cannot run there
    source.download_weights()
    return source.folder


def _plan_job(source: Source, placement: Placement) -> Job:
    quantization = default_quantization(
        placement.kind, placement.backend, placement.drafts, placement.weight_format
    )
    if not (placement.drafts or placement.weight_format):
        quantization = spare_small_target(source, quantization, placement.kind)
    return Job.plan(source, quantization, placement.kind, str(placement.backend))
