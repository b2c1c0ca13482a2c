"""Weight compression through NNCF."""

import gc
import math
from dataclasses import replace
from pathlib import Path

from intel_spec.bundle import GRAPH, WEIGHTS, Json
from intel_spec.errors import UsageError
from intel_spec.export.options import Quantization

_NATIVE_GROUP_SIZES = (128, 64, 32)
_PER_CHANNEL = -1
_WIDTH_NAMES = (
    *("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"),
    *("intermediate_size", "moe_intermediate_size", "ffn_dim", "n_inner"),
)


def fit_group_size(name: str, config: Json, quantization: Quantization) -> Quantization:
    """Settles an INT4 group size from the config, so that a bad one fails before the slow work."""
    if quantization.weight_format != "int4":
        return quantization
    widths = {config[key] for key in _WIDTH_NAMES if isinstance(config.get(key), int)}
    if config.get("head_dim") and config.get("num_attention_heads"):
        widths.add(config["head_dim"] * config["num_attention_heads"])
    common = math.gcd(*widths)
    fitting = next((size for size in _NATIVE_GROUP_SIZES if common % size == 0), _PER_CHANNEL)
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
    if quantization.weight_format != "int4":
        return quantization.weight_format
    return "int4 per channel" if size == _PER_CHANNEL else f"int4 in groups of {size}"


def compress(folder: Path, quantization: Quantization) -> None:
    """Replaces the folder's float IR with a compressed one."""
    compressed = folder / "compressed.xml"
    _write_compressed(folder / GRAPH, compressed, quantization)
    gc.collect()  # Windows cannot replace a file that is still mapped
    compressed.with_suffix(".bin").replace(folder / WEIGHTS)
    compressed.replace(folder / GRAPH)


def _write_compressed(source: Path, destination: Path, quantization: Quantization) -> None:
    import nncf
    import openvino as ov

    mode = f"{quantization.weight_format}_{'sym' if quantization.sym else 'asym'}"
    options = (
        {"group_size": quantization.group_size} if quantization.weight_format == "int4" else {}
    )
    model = nncf.compress_weights(
        ov.Core().read_model(source), mode=nncf.CompressWeightsMode(mode), **options
    )
    ov.save_model(model, destination, compress_to_fp16=False)
