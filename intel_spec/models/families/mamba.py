"""The Mamba-2 layer that Nemotron-H and Granite's hybrids share."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.mamba import Mamba

# transformers writes an infinity as an object, since JSON has none.
_NO_LIMITS = [0, math.inf], [0, {"__float__": "Infinity"}]


class MambaSizes(NamedTuple):
    """What the two families' configs say under different names."""

    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    has_bias: Any
    has_convolution_bias: Any


def mamba(config: Config, parts: Parts, layer: int, module: str, sizes: MambaSizes) -> Mamba:
    """One matrix makes the gates, then what is convolved, and then the time steps."""
    config.only("time_step_limit", *_NO_LIMITS)
    config.ignore("time_step_(min|max|floor|rank)|mamba_ssm_cache_dtype|(mamba_)?chunk_size")
    if sizes.heads % sizes.groups:
        raise config.unknown("n_groups" if config.get("n_groups") else "mamba_n_groups")
    inner, heads = sizes.heads * sizes.head_size, sizes.heads
    channels = inner + 2 * sizes.groups * sizes.state_size
    rows = inner + channels + heads
    whole = parts.linear(layer, f"{module}.in_proj", parts.width, rows, sizes.has_bias)
    bias = parts.vector(layer, f"{module}.conv1d.bias", channels)
    weights = parts.vector(layer, f"{module}.conv1d.weight", channels, 1, sizes.taps)
    return Mamba(
        replace(whole, part=range(inner)),
        replace(whole, part=range(inner, inner + channels)),
        replace(whole, part=range(inner + channels, rows)),
        parts.vector(layer, f"{module}.dt_bias", heads),
        replace(parts.vector(layer, f"{module}.A_log", heads), is_logarithm=True),
        parts.vector(layer, f"{module}.D", heads),
        Convolution(weights, bias if sizes.has_convolution_bias else None),
        replace(parts.norm(layer, f"{module}.norm", inner // sizes.groups), groups=sizes.groups),
        parts.linear(layer, f"{module}.out_proj", inner, parts.width, sizes.has_bias),
        sizes.groups,
        sizes.state_size,
    )
