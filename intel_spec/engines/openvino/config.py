"""OpenVINO's properties on a CPU or a GPU, and the choice between native and stock kernels."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import openvino as ov

from intel_spec.engines.base.engine import Engine
from intel_spec.environment import compiled_cache
from intel_spec.errors import UsageError
from intel_spec.hardware import cpu
from intel_spec.hardware.devices import Device
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.rewrite import Rewrite
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.placement import Placement

Properties = dict[str, Any]

# The plugins' own defaults (bf16, a u8 cache, quantized activations) make a pass over several
# tokens stray far from single steps.
_PRECISIONS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f16",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}
# The tiles take no f32. Whoever names the stock kernels there wants their speed.
_AMX_PRECISIONS = {"INFERENCE_PRECISION_HINT": "bf16", "KV_CACHE_PRECISION": "bf16"}
_STOCK_ONLY_PROPERTIES = ("CACHE_DIR", "KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION")


def plugin_config(device: Device, placement: Placement) -> tuple[Properties, Properties]:
    """Ours and the user's. Call it first, so that the weights are packed on the chosen node."""
    config = {"PERFORMANCE_HINT": "LATENCY", **_PRECISIONS}
    if device.kind == "cpu":
        config |= _thread_config(placement)
    else:
        cache = compiled_cache(device.name, ov.get_version())
        config |= {"INFERENCE_PRECISION_HINT": "f16", "CACHE_DIR": str(cache)}
    # In a pair on two devices, NPUW's properties are the other model's.
    return config, {k: v for k, v in placement.ov_config.items() if not k.startswith("NPU")}


def _thread_config(placement: Placement) -> Properties:
    """Given any core, OpenVINO fills the performance ones first and the low-power ones last."""
    threads = cpu.claim_cores(placement.threads, placement.numa_node)
    if not (placement.threads or cpu.chooses_threads()):
        return {}
    any_core = placement.threads or cpu.uses_efficient_cores()
    return {
        "INFERENCE_NUM_THREADS": str(threads),
        "SCHEDULING_CORE_TYPE": "ANY_CORE" if any_core else "PCORE_ONLY",
    }


def stock_engine(device: Device, config: Properties) -> Engine:
    return Engine("openvino", device.label, "stock", device.name, Path(config["CACHE_DIR"]))


def choose_kernels(
    model: ov.Model,
    use_native: Callable[[ov.Model, str | None], Rewrite],
    folder: ModelFolder,
    placement: Placement,
    config: Properties,
    users: Properties,
) -> tuple[Rewrite | None, Engine]:
    """On a CPU. It rewrites the model, or sets the stock kernels' precisions in `config`."""
    reason = "as asked"
    if placement.kernels != "stock":
        try:
            _check_properties(users)
            rewrite = use_native(model, placement.instruction_set)
            return rewrite, Engine("openvino", "cpu", "native", rewrite.instruction_set)
        except NotCoveredError as error:
            if placement.kernels == "native":
                raise UsageError(
                    f"The native kernels cannot run {folder.path}: {error}. "
                    "Or choose the kernels 'auto' or 'stock'."
                ) from None
            reason = f"no native kernels: {error}"
    if is_float32(model):
        config["KV_CACHE_PRECISION"] = "f32"
    elif placement.kernels == "stock" and "amx" in cpu.cpu_features():
        config |= _AMX_PRECISIONS
    return None, Engine("openvino", "cpu", "stock", reason)


def _check_properties(ov_config: Mapping[str, Any]) -> None:
    for name, value in ov_config.items():
        text = value.get_type_name() if isinstance(value, ov.Type) else str(value)
        if text != _PRECISIONS.get(name, text) or (name in _STOCK_ONLY_PROPERTIES and text):
            raise NotCoveredError(f"ov_config sets {name}={text}, which only stock kernels honour")


def is_float32(model: ov.Model) -> bool:
    """Whoever exports fp32 wants the reference's text, so all else keeps that precision too."""
    weights = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
    largest = max(weights, key=lambda node: node.get_byte_size())
    return bool(largest.get_element_type() == ov.Type.f32)
