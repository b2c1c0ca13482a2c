"""OpenVINO's properties on a CPU or a GPU."""

from pathlib import Path
from typing import Any

import openvino as ov

from intel_spec.engines.base.engine import Engine
from intel_spec.environment import compiled_cache
from intel_spec.hardware import cpu
from intel_spec.hardware.devices import Device
from intel_spec.models.storage.room import existing_or_writable
from intel_spec.routing.objections import PRECISIONS
from intel_spec.routing.options import LoadOptions
from intel_spec.routing.route import Route

Properties = dict[str, Any]

# The tiles take no f32. Whoever names the stock kernels there wants their speed.
_AMX_PRECISIONS = {"INFERENCE_PRECISION_HINT": "bf16", "KV_CACHE_PRECISION": "bf16"}


def plugin_config(device: Device, options: LoadOptions) -> tuple[Properties, Properties]:
    """Ours and the user's. Call it first, so that the weights are packed on the chosen node."""
    config = {"PERFORMANCE_HINT": "LATENCY", **PRECISIONS}
    if device.kind == "cpu":
        config |= _thread_config(options)
    else:
        cache = existing_or_writable("graphs", compiled_cache(device.name, ov.get_version()))
        config |= {"INFERENCE_PRECISION_HINT": "f16", "CACHE_DIR": str(cache)}
    # In a pair on two devices, NPUW's properties are the other model's.
    return config, {k: v for k, v in options.ov_config.items() if not k.startswith("NPU")}


def _thread_config(options: LoadOptions) -> Properties:
    """Given any core, OpenVINO fills the performance ones first and the low-power ones last."""
    threads = cpu.claim_cores(options.threads, options.numa_node)
    if not (options.threads or cpu.chooses_threads()):
        return {}
    any_core = options.threads or cpu.uses_efficient_cores()
    return {
        "INFERENCE_NUM_THREADS": str(threads),
        "SCHEDULING_CORE_TYPE": "ANY_CORE" if any_core else "PCORE_ONLY",
    }


def use_stock_kernels(model: ov.Model, route: Route, config: Properties) -> Engine:
    """On a CPU, it sets their precisions in `config`."""
    if route.device.kind == "cpu":
        if is_float32(model):
            config["KV_CACHE_PRECISION"] = "f32"
        elif route.options.kernels == "stock" and "amx" in cpu.cpu_features():
            config |= _AMX_PRECISIONS
    cache = Path(config["CACHE_DIR"]) if "CACHE_DIR" in config else None
    return Engine("openvino", route.device.label, "stock", route.stock_reason(), cache)


def is_float32(model: ov.Model) -> bool:
    """Whoever exports fp32 wants the reference's text, so all else keeps that precision too."""
    weights = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
    largest = max(weights, key=lambda node: node.get_byte_size())
    return bool(largest.get_element_type() == ov.Type.f32)
