"""Computes the frequencies of rotary positions, with each scaling that configs name."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.models.families.config import Config
from intel_spec.models.layers.attention import Rope
from intel_spec.models.storage.positions import stated_context

Frequencies = NDArray[np.float64]


def read_rope(config: Config, head_size: int, theta: float = 10_000.0, **usual: Any) -> Rope:
    """transformers 5 writes rope_parameters, and earlier releases rope_theta and rope_scaling."""
    scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
    return make_rope(
        config, scaling or parameters, head_size, config.number("rope_theta", theta), **usual
    )


def make_rope(
    config: Config,
    given: Any,
    head_size: int,
    theta: float,
    share: float = 1.0,
    sections: list[int] | None = None,
) -> Rope:
    """The last three are the family's defaults. Only one that sees has `sections`."""
    if not isinstance(given or {}, dict):
        raise config.unknown("rope_parameters")
    rope = Config(given or {}, "RoPE parameters")
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", share))
    theta, kind = rope.number("rope_theta", theta), rope.get("rope_type", rope.get("type"))
    size = head_size if kind == "proportional" else int(head_size * share)
    if not 2 <= size <= head_size or size % 2:
        raise config.unknown("partial_rotary_factor")
    if config.get("model_type") == "phi3" and kind in ("su", "yarn"):  # its earlier names
        kind = "longrope"
    if not (scale := _SCALINGS.get(str(kind or "default"))) or theta <= 1:
        raise rope.unknown("rope_type" if theta > 1 else "rope_theta")
    usual = theta ** -(np.arange(0, size, 2) / size)
    frequencies, factor = scale(usual, theta, rope, config)
    long = _divided(usual, rope, "long_factor") if kind == "longrope" else np.empty(0)
    axes = _axes(rope, sections, len(frequencies)) if sections else ()
    rope.check_all_is_read()
    return Rope(_rounded(frequencies), factor, axes, _rounded(long))


def _rounded(frequencies: Frequencies) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def _divided(usual: Frequencies, rope: Config, name: str) -> Frequencies:
    divisors = rope.each(name, [None] * len(usual))
    if not all(type(each) in (int, float) and each > 0 for each in divisors):
        raise rope.unknown(name)
    return usual / np.array(divisors, np.float64)


def _axes(rope: Config, usual: list[int], pairs: int) -> tuple[int, ...]:
    """The pairs take time, height and width in turns, until a section has its number."""
    rope.only("mrope_interleaved", True)
    sections = rope.each("mrope_section", usual)
    if not all(type(each) is int for each in sections):
        raise rope.unknown("mrope_section")
    return tuple(pair % 3 * (pair < 3 * sections[pair % 3]) for pair in range(pairs))


def _lengths(rope: Config, config: Config) -> tuple[float, float]:
    """Gives the context that the model was trained with, and the factor by which it has grown."""
    name, unstated = "original_max_position_embeddings", {"model_type": config.get("model_type")}
    stated = config.number("max_position_embeddings", stated_context(unstated))
    original = config.number(name, rope.number(name, stated))
    return original, rope.number("factor", stated / original)


def _plain(usual: Frequencies, _: float, rope: Config, config: Config) -> tuple[Frequencies, float]:
    return usual, 1.0


def _dynamic(
    usual: Frequencies, _: float, rope: Config, config: Config
) -> tuple[Frequencies, float]:
    """Its factor acts only past the stated context, which is where ours ends."""
    rope.get("factor")
    return usual, 1.0


def _linear(
    usual: Frequencies, _: float, rope: Config, config: Config
) -> tuple[Frequencies, float]:
    return usual / rope.number("factor"), 1.0


def _proportional(
    usual: Frequencies, _: float, rope: Config, config: Config
) -> tuple[Frequencies, float]:
    """Its pairs span the whole head, and only the first share of them turn."""
    turning = int(rope.number("partial_rotary_factor", 1.0) * len(usual))
    return usual * (np.arange(len(usual)) < turning) / rope.number("factor", 1.0), 1.0


def _llama3(
    usual: Frequencies, _: float, rope: Config, config: Config
) -> tuple[Frequencies, float]:
    original, factor = _lengths(rope, config)
    turns = original * usual / (2 * math.pi)
    kept = np.interp(
        turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1]
    )
    return usual * (kept + (1 - kept) / factor), 1.0


def _yarn(
    usual: Frequencies, theta: float, rope: Config, config: Config
) -> tuple[Frequencies, float]:
    original, factor = _lengths(rope, config)
    low, high = (
        len(usual) * math.log(original / (2 * math.pi * turns)) / math.log(theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(usual) - 1)
    scaled = np.clip((np.arange(len(usual)) - low) / (high - low or 0.001), 0, 1)
    growth = 0.1 * math.log(max(factor, 1))
    above, below = rope.optional("mscale"), rope.optional("mscale_all_dim")
    size = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    size *= rope.number("attn_factor", 1.0)  # as in vLLM, for which DeepSeek wrote it
    return usual * (1 - scaled + scaled / factor), rope.number("attention_factor", size)


def _longrope(
    usual: Frequencies, _: float, rope: Config, config: Config
) -> tuple[Frequencies, float]:
    original, factor = _lengths(rope, config)
    if original <= 1:
        raise config.unknown("original_max_position_embeddings")
    size = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    return _divided(usual, rope, "short_factor"), rope.number("attention_factor", size)


_SCALINGS: dict[str, Callable[[Frequencies, float, Config, Config], tuple[Frequencies, float]]] = {
    "default": _plain,
    "dynamic": _dynamic,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
