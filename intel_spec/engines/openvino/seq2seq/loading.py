"""Compiles an encoder-decoder's graphs for a CPU."""

from typing import Any

import openvino as ov

from intel_spec.decoding.runner import Limits, Runner
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.openvino.config import is_float32, plugin_config, use_stock_kernels
from intel_spec.engines.openvino.graphs import compile_model, read_graph
from intel_spec.engines.openvino.seq2seq.alignment import Aligner
from intel_spec.engines.openvino.seq2seq.encoder import Encoder
from intel_spec.engines.openvino.seq2seq.graph import Decoder
from intel_spec.engines.openvino.seq2seq.native import (
    NativeSeq2SeqRunner,
    build_native,
    with_native_products,
)
from intel_spec.engines.openvino.seq2seq.stock import StockSeq2SeqRunner, build_stock
from intel_spec.hardware.cpu import cpu_features
from intel_spec.kernels.rewrite import Rewrite
from intel_spec.models.storage.bundle import ENCODER_GRAPH
from intel_spec.routing.route import Route

_USUAL_TEXT = 64
_EXACTNESS = ("INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE")


def load_seq2seq(route: Route, is_native: bool) -> tuple[Runner, Engine]:
    """Raises NotCoveredError for a graph that the native kernels were to run, and cannot."""
    folder, options = route.folder, route.options
    config, users = plugin_config(route.device, options)
    core = ov.Core()
    decoder = Decoder(core, folder)
    # An encoder gives the same states with or without a draft, so it may use faster arithmetic.
    is_exact = is_float32(decoder.model)
    fast = {name: value for name, value in config.items() if is_exact or name not in _EXACTNESS}
    projector = decoder.projector()

    def compile_exactly(model: ov.Model) -> ov.CompiledModel:
        return compile_model(core, model, "CPU", config, users)

    rewrite: Rewrite | None = None
    if is_native:
        built, rewrite = build_native(Decoder(core, folder), route.instruction_set)
        engine = Engine("openvino", "cpu", "native", rewrite.instruction_set)
    else:
        engine = use_stock_kernels(decoder.model, route, config)
    # Our products are faster than stock ones in float32. They are not known to beat bf16.
    prefers_ours = options.kernels == "native" or "avx512_bf16" not in cpu_features()

    def compile_fast(model: ov.Model) -> ov.CompiledModel:
        if rewrite and prefers_ours:
            return compile_exactly(with_native_products(model, rewrite.instruction_set))
        return compile_model(core, model, "CPU", fast, users)

    usual_length = folder.config.get("max_source_positions", _USUAL_TEXT)
    graph = read_graph(core, folder.path / ENCODER_GRAPH)
    encoder = Encoder(graph, projector, compile_fast, usual_length)
    context = min(folder.context, options.max_context or folder.context)
    limits = Limits(context, decoder.vocabulary, slots=options.max_batch)
    runner: Any
    if rewrite:
        runner = NativeSeq2SeqRunner(compile_exactly(built), limits, rewrite, encoder)
    else:
        biases = decoder.distance_biases()
        runner = StockSeq2SeqRunner(compile_exactly(build_stock(decoder)), limits, encoder, biases)
    runner.aligner = Aligner(lambda: Decoder(core, folder), compile_exactly, encoder)
    return runner, engine
