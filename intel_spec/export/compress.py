"""Weight compression through NNCF."""

import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from intel_spec.bundle import ENCODER_GRAPH, Json, ModelFolder
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.export.options import PER_CHANNEL, Quantization

NATIVE_GROUP_SIZES = (128, 64, 32)
_WIDTH_NAMES = (
    *("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"),
    *(
        "intermediate_size",
        "moe_intermediate_size",
        "ffn_dim",
        "n_inner",
        "d_ff",
        "decoder_ffn_dim",
    ),
)


def fit_group_size(
    name: str, config: Json, quantization: Quantization, sizes: Sequence[int] = NATIVE_GROUP_SIZES
) -> Quantization:
    """Settles an INT4 group size from the config, so that a bad one fails before the slow work."""
    if quantization.weight_format != "int4":
        return quantization
    widths = {config[key] for key in _WIDTH_NAMES if isinstance(config.get(key), int)}
    if config.get("head_dim") and config.get("num_attention_heads"):
        widths.add(config["head_dim"] * config["num_attention_heads"])
    if config.get("d_kv") and config.get("num_heads"):
        widths.add(config["d_kv"] * config["num_heads"])
    common = math.gcd(*widths)
    fitting = next((size for size in sizes if common % size == 0), PER_CHANNEL)
    asked = quantization.group_size
    if asked is not None and common % asked:
        width = min(width for width in widths if width % asked)
        raise UsageError(
            f"A group size of {asked} does not divide {name}'s width of {width}. "
            f"Use {fitting}, or leave the size out."
        )
    return replace(quantization, group_size=asked or fitting)


def describe(quantization: Quantization) -> str:
    size = quantization.group_size
    if size is None or quantization.weight_format != "int4":
        return quantization.weight_format
    return "int4 per channel" if size == PER_CHANNEL else f"int4 in groups of {size}"


def compress(folder: Path, quantization: Quantization, calibration: Sequence[list[int]]) -> None:
    """Replaces the folder's float IRs with compressed ones."""
    compressed = folder / "compressed.xml"
    for graph in ModelFolder(folder).graphs:
        # An encoder is bound by arithmetic, so INT4 would only cost it accuracy.
        chosen = Quantization("int8") if graph.name == ENCODER_GRAPH else quantization
        _write_compressed(graph, compressed, chosen, calibration)
        gc.collect()  # Windows cannot replace a file that is still mapped
        compressed.with_suffix(".bin").replace(graph.with_suffix(".bin"))
        compressed.replace(graph)


def _write_compressed(
    source: Path, destination: Path, quantization: Quantization, calibration: Sequence[list[int]]
) -> None:
    import nncf
    import openvino as ov

    model = ov.Core().read_model(source)
    data: dict[str, Any] = {}
    if calibration:
        names = {port.get_any_name() for port in model.inputs}
        dataset = nncf.Dataset([_model_inputs(tokens, names) for tokens in calibration])
        data = {"dataset": dataset, "subset_size": len(calibration)}
    method = _smooth_quant if quantization.weight_format == "w8a8" else _compress_weights
    try:
        model = method(model, quantization, **data)
    except (
        nncf.ValidationError,
        nncf.InvalidGroupSizeError,
        nncf.ParameterNotSupportedError,
    ) as error:
        raise ModelError(
            f"NNCF cannot compress to {describe(quantization)}: {summarize(error)}. "
            "Change the quantization flags."
        ) from error
    ov.save_model(model, destination, compress_to_fp16=False)


def _compress_weights(model: Any, quantization: Quantization, **data: Any) -> Any:
    import nncf

    mode = f"{quantization.weight_format}_{'sym' if quantization.sym else 'asym'}"
    names = ("group_size", "ratio", "all_layers", "awq", "scale_estimation", "gptq")
    options = {name: getattr(quantization, name) for name in names}
    if quantization.weight_format == "int8":
        options = {}
    return nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options, **data)


def _smooth_quant(model: Any, quantization: Quantization, dataset: Any, subset_size: int) -> Any:
    import nncf

    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
    if quantization.smooth_quant_alpha is not None:
        advanced.smooth_quant_alphas.matmul = quantization.smooth_quant_alpha
    return nncf.quantize(
        model,
        dataset,
        subset_size=subset_size,
        model_type=nncf.ModelType.TRANSFORMER,
        # Quantizers around attention would stop its rewrite to pages.
        ignored_scope=nncf.IgnoredScope(types=["ScaledDotProductAttention"], validate=False),
        advanced_parameters=advanced,
    )


def _model_inputs(tokens: list[int], names: set[str]) -> dict[str, Any]:
    ids = np.array([tokens], np.int64)
    inputs = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(len(tokens), dtype=np.int64)[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    return {name: value for name, value in inputs.items() if name in names}
