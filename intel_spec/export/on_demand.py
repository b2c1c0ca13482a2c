"""Exports a model that was named for loading and is not ready. A bundle never needs this."""

from typing import Any

from intel_spec.environment import require_optimum
from intel_spec.export.base.quantization import default_quantization
from intel_spec.export.conversion.job import Job, spare_small_target
from intel_spec.hardware.profiles import OPENVINO
from intel_spec.models.families.vision import Vision
from intel_spec.models.readers.tensors import Tensor
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.progress import quiet
from intel_spec.routing.route import Route


@quiet()
def export_for(source: Source, route: Route) -> ModelFolder:
    return _plan_job(source, route).export_alone().target


@quiet()
def requantize(source: Source, config: Any) -> ModelFolder:
    require_optimum("quantization_config")
    from intel_spec.export.conversion import requantize

    return requantize.requantize(source, config)


def encoder_graphs(vision: Vision, weights: dict[str, Tensor]) -> dict[str, Any]:
    from intel_spec.export.direct.vision import build_vision

    return build_vision(vision, weights)


def make_loadable(source: Source, route: Route) -> ModelFolder:
    """The torch backend runs a whole model's checkpoint as it is."""
    if route.backend == OPENVINO or source.head:
        return export_for(source, route)
    _plan_job(source, route)  # which refuses what cannot run there
    source.download_weights()
    return source.folder


def _plan_job(source: Source, route: Route) -> Job:
    quantization = default_quantization(
        route.device.kind, route.backend, route.drafts, route.options.weight_format
    )
    if not (route.drafts or route.options.weight_format):
        quantization = spare_small_target(source, quantization, route.device.kind)
    return Job.plan(source, quantization, route.device.kind, route.backend)
