"""The precision that a model is exported to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from intel_spec.errors import UsageError
from intel_spec.hardware.profiles import profile_of
from intel_spec.models.storage.bundle import Json

FLOAT_FORMATS = ("fp16", "fp32")  # of an IR
PER_CHANNEL = -1
NATIVE_GROUP_SIZES = (128, 64, 32)
GROUP_BITS = 24  # of a scale and a zero point, as the kernels pack them
_WIDTH_NAMES = (
    *("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"),
    *("intermediate_size", "moe_intermediate_size", "ffn_dim"),
    *("n_inner", "d_ff", "decoder_ffn_dim"),
)


@dataclass(frozen=True)
class Quantization:
    """A format of weights, with the settings of its rounding."""

    weight_format: str  # one of WEIGHT_FORMATS, or "w8a8"
    group_size: int | None = None  # None picks one that fits
    mean_bits: float | None = None  # up to which the sensitive matrices are refined
    sym: bool = False
    ratio: float | None = None
    all_layers: bool = False
    awq: bool = False
    scale_estimation: bool = False
    gptq: bool = False
    smooth_quant_alpha: float | None = None

    @property
    def needs_text(self) -> bool:
        return self.awq or self.scale_estimation or self.gptq or self.weight_format == "w8a8"


def default_quantization(
    kind: str, backend: str | None, drafts: bool, weight_format: str | None
) -> Quantization:
    profile = profile_of(kind, backend)
    weight_format = weight_format or (profile.draft_format if drafts else profile.target_format)
    return Quantization(
        weight_format,
        mean_bits=profile.mean_bits if weight_format == "int4" and not drafts else None,
        sym=profile.symmetric and weight_format in ("int4", "int8"),
    )


QUANTIZATION_NAMES = tuple(each.name for each in fields(Quantization))


def fit_group_size(
    name: str,
    config: Json,
    quantization: Quantization,
    sizes: Sequence[int] = NATIVE_GROUP_SIZES,
    known: Sequence[int] = (),
) -> Quantization:
    """Settles an INT4 group size from the config, so that a bad one fails before the slow work.

    `known` are the widths that a description gives.
    """
    if quantization.weight_format != "int4":
        return quantization
    widths = {config[key] for key in _WIDTH_NAMES if isinstance(config.get(key), int)} | {*known}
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
    size, bits = asked or fitting, quantization.mean_bits
    has_room = bits and (size == PER_CHANNEL or bits > 4 + GROUP_BITS / size)
    return replace(quantization, group_size=size, mean_bits=bits if has_room else None)


def describe(quantization: Quantization) -> str:
    size = quantization.group_size
    if size is None or quantization.weight_format != "int4":
        return quantization.weight_format
    text = "int4 per channel" if size == PER_CHANNEL else f"int4 in groups of {size}"
    return f"{text}, refined to {bits:g} bits" if (bits := quantization.mean_bits) else text
