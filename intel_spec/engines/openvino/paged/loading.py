"""Compiles an IR for the paged runner: on a GPU, or on a CPU with native kernels where they fit."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import openvino as ov

from intel_spec.decoding.runner import Limits
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.openvino.config import choose_kernels, plugin_config, stock_engine
from intel_spec.engines.openvino.graphs import compile_model
from intel_spec.engines.openvino.mending import accept_frequencies
from intel_spec.engines.openvino.paged.caches import DeviceMemory, HostMemory, PagedCache
from intel_spec.engines.openvino.paged.graph import read_paged_model
from intel_spec.engines.openvino.paged.runner import GraphRunner
from intel_spec.hardware.devices import Device
from intel_spec.kernels.arithmetic import PAGE_TOKENS
from intel_spec.kernels.rewrite import Rewrite, use_native_kernels
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.placement import Placement

logger = logging.getLogger(__name__)

_GPU_PASS_TOKENS = 1024


def load_paged(
    folder: ModelFolder, device: Device, placement: Placement, output_ids: Sequence[int] | None
) -> tuple[GraphRunner, Engine]:
    config, users = plugin_config(device, placement)
    core = ov.Core()
    model, vocabulary = read_paged_model(core, folder, output_ids, taps=placement.taps)
    rope = accept_frequencies(model, folder)
    most = folder.context if rope else folder.short_context or folder.context
    limits = Limits(min(most, placement.max_context or most), vocabulary, trees=True)
    switch = folder.short_context if rope else None
    limits = replace(limits, slots=placement.max_batch, short_context=switch)
    rewrite: Rewrite | None = None

    def shorten(layers: int) -> ov.CompiledModel:
        short, _ = read_paged_model(core, folder, output_ids, layers)
        accept_frequencies(short, folder)
        if rewrite:
            use_native_kernels(short, rewrite.instruction_set, rewrite)
        else:
            logger.warning("Stock kernels pack the early exit's layers and head a second time.")
        return compile_model(core, short, device.openvino_name, config, users)

    if device.kind == "gpu":
        compiled = compile_model(core, model, device.openvino_name, config, users)
        # [page, head, token, size]. It is 16 today, but the plugin's to choose.
        page_tokens = compiled.input("value_cache.0").get_partial_shape()[2].get_length()
        memory = DeviceMemory(core.get_default_context(device.openvino_name))
        cache = PagedCache(compiled, page_tokens, memory, {})
        runner = GraphRunner(
            compiled, replace(limits, chunk=_GPU_PASS_TOKENS), cache, rope, shorten
        )
        return runner, stock_engine(device, config)

    rewrite, engine = choose_kernels(model, use_native_kernels, folder, placement, config, users)
    compiled = compile_model(core, model, "CPU", config, users)
    cache = PagedCache(compiled, PAGE_TOKENS, HostMemory(), rewrite.caches if rewrite else {})
    return GraphRunner(compiled, limits, cache, rope, shorten), engine
