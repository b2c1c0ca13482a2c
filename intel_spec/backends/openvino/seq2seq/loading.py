"""Compiles an encoder-decoder's graphs for a CPU."""

import openvino as ov

from intel_spec.backends.engine import Engine
from intel_spec.backends.hardware.devices import Device
from intel_spec.backends.openvino.config import choose_kernels, is_float32, plugin_config
from intel_spec.backends.openvino.graphs import compile_model, read_graph
from intel_spec.backends.openvino.seq2seq.encoder import Encoder
from intel_spec.backends.openvino.seq2seq.graph import Decoder
from intel_spec.backends.openvino.seq2seq.native import NativeSeq2SeqRunner, build_native
from intel_spec.backends.openvino.seq2seq.stock import StockSeq2SeqRunner, build_stock
from intel_spec.backends.placement import Placement
from intel_spec.decoding.runner import Limits, Runner
from intel_spec.kernels.rewrite import Rewrite
from intel_spec.models.bundle import ENCODER_GRAPH, ModelFolder

_USUAL_TEXT = 64
_EXACTNESS = ("INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE")


def load_seq2seq(
    folder: ModelFolder, device: Device, placement: Placement
) -> tuple[Runner, Engine]:
    config, users = plugin_config(device, placement)
    core = ov.Core()
    decoder, built = Decoder(core, folder), []
    # An encoder gives the same states with or without a draft, so it may use faster arithmetic.
    is_exact = is_float32(decoder.model)
    fast = {name: value for name, value in config.items() if is_exact or name not in _EXACTNESS}
    encoder = Encoder(
        read_graph(core, folder.path / ENCODER_GRAPH),
        decoder.projector(),
        lambda model: compile_model(core, model, "CPU", fast, users),
        folder.config.get("max_source_positions", _USUAL_TEXT),
    )

    def use_native(_: ov.Model, instruction_set: str | None) -> Rewrite:
        model, rewrite = build_native(Decoder(core, folder), instruction_set)
        built.append(model)
        return rewrite

    rewrite, engine = choose_kernels(decoder.model, use_native, folder, placement, config, users)
    context = min(folder.context, placement.max_context or folder.context)
    limits = Limits(context, decoder.vocabulary, slots=placement.max_batch)
    if rewrite:
        compiled = compile_model(core, built[0], "CPU", config, users)
        return NativeSeq2SeqRunner(compiled, limits, rewrite, encoder), engine
    biases = decoder.distance_biases()
    compiled = compile_model(core, build_stock(decoder), "CPU", config, users)
    return StockSeq2SeqRunner(compiled, limits, encoder, biases), engine
