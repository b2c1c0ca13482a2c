"""Says which kernels a model will get on this machine."""

from intel_spec.engines.dispatch import load_runner
from intel_spec.engines.tuning import Tuning
from intel_spec.export.planning.plan import Part
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.executor import load_executor
from intel_spec.routing.choice import route_here
from intel_spec.routing.objections import COVERED_TYPES


def forecast_kernels(part: Part, can_load: bool) -> tuple[str, str]:
    """Returns "native", "stock" or "unknown", and the reason. Only a graph settles it for sure."""
    folder = part.source.folder
    if part.kind != "cpu":
        return "stock", f"the native kernels are for a CPU, and it goes to {part.kind}"
    route = route_here(folder, device="cpu", keeps_packed=False)
    if (folder.is_ir or route.info.scheme) and can_load and not part.source.head:
        tuning = Tuning.load(folder)
        engine = load_runner(tuning.apply(route) if tuning else route)[1]
        return engine.kernels, engine.reason

    if not any(row.kernels == "native" for row in route.engines):
        return "stock", route.stock_reason()
    try:
        instruction_set = load_executor().instruction_sets[0]
    except NotCoveredError as reason:
        return "stock", str(reason)
    if route.info.has_float_graph:
        return "stock", "the model has float weights"
    if part.source.head:
        return "native", f"{instruction_set}, if its target runs on the executor"
    if folder.is_quantized_gguf:
        return "native", f"{instruction_set}, with its own GGUF weights"
    if route.info.scheme:
        return "native", f"{instruction_set}, with its own {route.info.scheme.name} weights"
    is_covered = folder.model_type in COVERED_TYPES or (part.job and not part.job.detour)
    if is_covered and part.job and not (folder.is_prequantized and part.job.detour):
        return "native", f"{instruction_set}, as {part.job.quantization.weight_format}"
    return "unknown", "that depends on its graph and weights; check its bundle in a local folder"
