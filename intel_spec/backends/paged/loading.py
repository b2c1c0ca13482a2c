"""Compiles an IR for the paged runner: on a GPU, or on a CPU with native kernels where they fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import openvino as ov

from intel_spec.backends import cpu
from intel_spec.backends.devices import Device
from intel_spec.backends.engine import Engine
from intel_spec.backends.ov_models import compile_model
from intel_spec.backends.paged.caches import DeviceMemory, HostMemory
from intel_spec.backends.paged.graph import read_paged_model
from intel_spec.backends.paged.runner import PagedRunner
from intel_spec.backends.placement import Placement
from intel_spec.bundle import ModelFolder
from intel_spec.decoding.runner import Limits
from intel_spec.environment import compiled_cache
from intel_spec.errors import UsageError
from intel_spec.kernels.library import PAGE_TOKENS, NotCoveredError
from intel_spec.kernels.rewrite import use_native_kernels

# The plugins' own defaults (bf16, a u8 cache, quantized activations) make a pass over several
# tokens stray far from single steps.
_PRECISIONS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f16",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}
_AMX_PRECISIONS = {"INFERENCE_PRECISION_HINT": "bf16", "KV_CACHE_PRECISION": "bf16"}
_STOCK_ONLY_PROPERTIES = ("CACHE_DIR", "KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION")
_GPU_PASS_TOKENS = 1024


def load_paged(
    folder: ModelFolder, device: Device, placement: Placement, head_ids: Sequence[int] | None
) -> tuple[PagedRunner, Engine]:
    # In a pair on two devices, NPUW's properties are the other model's.
    users = {
        name: value for name, value in placement.ov_config.items() if not name.startswith("NPU")
    }
    config = {"PERFORMANCE_HINT": "LATENCY", **_PRECISIONS}
    if device.kind == "cpu":  # first, so that the weights are packed on the chosen node
        config["INFERENCE_NUM_THREADS"] = str(
            cpu.claim_cores(placement.threads, placement.numa_node)
        )
        config["SCHEDULING_CORE_TYPE"] = "ANY_CORE" if placement.threads else "PCORE_ONLY"
    core = ov.Core()
    model, vocabulary = read_paged_model(core, folder, head_ids)
    context = min(folder.context, placement.max_context or folder.context)
    limits = Limits(context, vocabulary, slots=placement.max_batch)

    if device.kind == "gpu":
        cache = compiled_cache(device.name, ov.get_version())
        config |= {"INFERENCE_PRECISION_HINT": "f16", "CACHE_DIR": str(cache)}
        compiled = compile_model(core, model, device.openvino_name, config, users)
        # [page, head, token, size]. It is 16 today, but the plugin's to choose.
        page_tokens = compiled.input("value_cache.0").get_partial_shape()[2].get_length()
        memory = DeviceMemory(compiled.get_context())
        runner = PagedRunner(compiled, limits, page_tokens, memory, _GPU_PASS_TOKENS)
        return runner, Engine("openvino", device.label, "stock", device.name, cache)

    wanted = placement.tuned_kernels or placement.kernels
    kernels, reason = "stock", "as `bench --tune` found" if placement.tuned_kernels else "as asked"
    uses_amx = "amx" in cpu.cpu_features() and wanted != "native"
    if _is_float32(model):
        config["KV_CACHE_PRECISION"], uses_amx = "f32", False
    if uses_amx:
        config, reason = config | _AMX_PRECISIONS, "AMX, which the native kernels do not use"
    elif wanted != "stock":
        kernels, reason = _try_native_kernels(model, folder, placement.kernels, users)
    compiled = compile_model(core, model, "CPU", config, users)
    return PagedRunner(compiled, limits, PAGE_TOKENS, HostMemory()), Engine(
        "openvino", "cpu", kernels, reason
    )


def _try_native_kernels(
    model: ov.Model, folder: ModelFolder, kernels: str, ov_config: Mapping[str, Any]
) -> tuple[str, str]:
    try:
        _check_properties(ov_config)
        return "native", use_native_kernels(model)
    except NotCoveredError as reason:
        if kernels == "native":
            raise UsageError(
                f"The native kernels cannot run {folder.path}: {reason}. "
                "Or choose the kernels 'auto' or 'stock'."
            ) from None
        return "stock", f"no native kernels: {reason}"


def _check_properties(ov_config: Mapping[str, Any]) -> None:
    for name, value in ov_config.items():
        text = value.get_type_name() if isinstance(value, ov.Type) else str(value)
        if text != _PRECISIONS.get(name, text) or (name in _STOCK_ONLY_PROPERTIES and text):
            raise NotCoveredError(f"ov_config sets {name}={text}, which only stock kernels honour")


def _is_float32(model: ov.Model) -> bool:
    """Whoever exports fp32 wants the reference's text, so all else keeps that precision too."""
    weights = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
    largest = max(weights, key=lambda node: node.get_byte_size())
    return bool(largest.get_element_type() == ov.Type.f32)
