"""Compiles an IR for the paged runner: on a GPU, or on a CPU with native kernels or stock ones."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import openvino as ov

from intel_spec.decoding.runner import Limits
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.openvino.config import plugin_config, use_stock_kernels
from intel_spec.engines.openvino.graphs import compile_model
from intel_spec.engines.openvino.mending import accept_frequencies
from intel_spec.engines.openvino.paged.caches import (
    STATE_TABLE,
    DeviceMemory,
    HostMemory,
    PagedCache,
)
from intel_spec.engines.openvino.paged.graph import read_paged_model
from intel_spec.engines.openvino.paged.recurrent import RecurrentRunner
from intel_spec.engines.openvino.paged.runner import GraphRunner
from intel_spec.engines.openvino.paged.trees import MaskingRunner
from intel_spec.kernels.arithmetic import PAGE_TOKENS
from intel_spec.kernels.library import load_library
from intel_spec.kernels.rewrite import Rewrite, use_native_kernels
from intel_spec.models.layers.attention import Attention
from intel_spec.models.layers.description import Description
from intel_spec.routing.route import Route

logger = logging.getLogger(__name__)

_GPU_PASS_TOKENS = 1024


def load_paged(
    route: Route, output_ids: Sequence[int] | None, is_native: bool
) -> tuple[GraphRunner, Engine]:
    """Raises NotCoveredError for a graph that the native kernels were to run, and cannot."""
    folder, device, options = route.folder, route.device, route.options
    config, users = plugin_config(device, options)
    if is_native:
        load_library()  # whose refusal saves reading the graph
    core = ov.Core()
    masks = not (is_native or route.drafts) and _suits_tree_masks(route.info.description)
    model, vocabulary = read_paged_model(core, folder, output_ids, None, route.taps, masks)
    rope = accept_frequencies(model, folder)
    most = folder.context if rope else folder.short_context or folder.context
    limits = Limits(min(most, options.max_context or most), vocabulary, trees=True)
    switch = folder.short_context if rope else None
    limits = replace(limits, slots=options.max_batch, short_context=switch)
    rewrite: Rewrite | None = None

    def shorten(layers: int) -> ov.CompiledModel:
        short, _ = read_paged_model(core, folder, output_ids, layers)
        accept_frequencies(short, folder)
        if rewrite:
            use_native_kernels(short, rewrite.instruction_set, rewrite)
        else:
            logger.warning("Stock kernels pack the early exit's layers and head a second time.")
        return compile_model(core, short, device.openvino_name, config, users)

    if is_native:
        rewrite = use_native_kernels(model, route.instruction_set)
        detour = f"in OpenVINO's graph, since {route.left_out['executor']}"
        engine = Engine("openvino", "cpu", "native", f"{rewrite.instruction_set}, {detour}")
    else:
        engine = use_stock_kernels(model, route, config)
    compiled = compile_model(core, model, device.openvino_name, config, users)
    page_tokens, memory = PAGE_TOKENS, HostMemory()
    if device.kind == "gpu":
        # [page, head, token, size]. It is 16 today, but the plugin's to choose.
        page_tokens = compiled.input("value_cache.0").get_partial_shape()[2].get_length()
        memory = DeviceMemory(core.get_default_context(device.openvino_name))
        limits = replace(limits, chunk=_GPU_PASS_TOKENS)
    cache = PagedCache(compiled, page_tokens, memory, rewrite.caches if rewrite else {})
    if route.info.form == "hybrid":
        tables = PagedCache(compiled, 1, memory, {}, STATE_TABLE)
        return RecurrentRunner(compiled, limits, cache, tables), engine
    return (MaskingRunner if masks else GraphRunner)(compiled, limits, cache, rope, shorten), engine


def _suits_tree_masks(description: Description | None) -> bool:
    """OpenVINO counts a window in places of the cache, which in a tree are not positions."""
    if not description or description.is_recurrent:
        return False
    return not any(layer.window for layer in description.parts(Attention))
