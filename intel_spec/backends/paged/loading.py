"""Compiles an IR for the paged runner, on native kernels where they cover it."""

from collections.abc import Mapping, Sequence
from typing import Any

import openvino as ov

from intel_spec.backends.engine import Engine
from intel_spec.backends.paged.graph import read_paged_model
from intel_spec.backends.paged.runner import PagedRunner
from intel_spec.bundle import ModelFolder
from intel_spec.decoding.runner import Limits
from intel_spec.errors import UsageError, summarize
from intel_spec.kernels.library import PAGE_TOKENS, NotCoveredError
from intel_spec.kernels.rewrite import use_native_kernels

# The plugin's own defaults (bf16, a u8 cache, quantized activations) make a pass over several
# tokens stray far from single steps.
_PRECISIONS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f16",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}
_STOCK_ONLY_PROPERTIES = ("CACHE_DIR", "KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION")


def load_paged(
    folder: ModelFolder, kernels: str, ov_config: Mapping[str, Any], head_ids: Sequence[int] | None
) -> tuple[PagedRunner, Engine]:
    core = ov.Core()
    model, vocabulary = read_paged_model(core, folder, head_ids)
    limits = Limits(folder.context, vocabulary)
    config = {"PERFORMANCE_HINT": "LATENCY", **_PRECISIONS}
    if _is_float32(model):
        config["KV_CACHE_PRECISION"] = "f32"
    engine = _choose_kernels(model, folder, kernels, ov_config)
    try:
        compiled = core.compile_model(model, "CPU", config | dict(ov_config))
    except RuntimeError as error:
        if not ov_config:
            raise
        raise UsageError(
            f"OpenVINO refused ov_config={dict(ov_config)}: {summarize(error)}. "
            "Correct or remove the property."
        ) from error
    return PagedRunner(compiled, limits, PAGE_TOKENS), engine


def _choose_kernels(
    model: ov.Model, folder: ModelFolder, kernels: str, ov_config: Mapping[str, Any]
) -> Engine:
    if kernels == "stock":
        return Engine("openvino", "CPU", "stock", "as asked")
    try:
        _check_properties(ov_config)
        return Engine("openvino", "CPU", "native", use_native_kernels(model))
    except NotCoveredError as reason:
        if kernels == "native":
            raise UsageError(
                f"The native kernels cannot run {folder.path}: {reason}. "
                "Or choose the kernels 'auto' or 'stock'."
            ) from None
        return Engine("openvino", "CPU", "stock", f"no native kernels: {reason}")


def _check_properties(ov_config: Mapping[str, Any]) -> None:
    for name, value in ov_config.items():
        text = value.get_type_name() if isinstance(value, ov.Type) else str(value)
        if text != _PRECISIONS.get(name, text) or (name in _STOCK_ONLY_PROPERTIES and text):
            raise NotCoveredError(f"ov_config sets {name}={text}, which only stock kernels honour")


def _is_float32(model: ov.Model) -> bool:
    """Whoever exports fp32 wants the reference's text, so the cache keeps that precision too."""
    weights = (node for node in model.get_ops() if node.get_type_name() == "Constant")
    largest = max(weights, key=lambda node: node.get_byte_size())
    return bool(largest.get_element_type() == ov.Type.f32)
