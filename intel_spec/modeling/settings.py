"""Merges and checks the keywords of `generate`. What cannot be honoured raises."""

import copy
import difflib
import logging
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

from transformers import GenerationConfig, WatermarkingConfig

from intel_spec.errors import UsageError

logger = logging.getLogger(__name__)

Settings = dict[str, Any]


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _one_of(*choices: Any) -> "_Check":
    return (lambda value: value in choices), "one of " + ", ".join(map(repr, choices))


_Check = tuple[Callable[[Any], bool], str]
_POSITIVE_INT: _Check = (lambda value: _is_int(value) and value > 0), "a whole number above 0"
_COUNT: _Check = (lambda value: _is_int(value) and value >= 0), "a whole number, 0 or more"
_POSITIVE: _Check = (lambda value: _is_real(value) and value > 0), "a number above 0"
_FRACTION: _Check = (lambda value: _is_real(value) and 0 <= value <= 1), "a number from 0 to 1"
_SWITCH = _one_of(True, False)
_TOKEN_IDS: _Check = (
    lambda value: all(map(_is_int, value if isinstance(value, list | tuple) else [value])),
    "a token id or a list of them",
)
_NUMBER: _Check = _is_real, "a number"
_LIST: _Check = (lambda value: isinstance(value, list | tuple)), "a list"
_ANY: _Check = (lambda _: True), "anything"  # transformers checks it
_STRINGS: _Check = (
    lambda value: all(
        isinstance(each, str) and each
        for each in (value if isinstance(value, list | tuple) else [value])
    ),
    "a string or a list of them, none empty",
)

# Each supported keyword, its default, and what a value other than None must be.
_SUPPORTED: dict[str, tuple[Any, _Check]] = {
    "max_new_tokens": (None, _POSITIVE_INT),
    "max_length": (None, _POSITIVE_INT),
    "min_new_tokens": (None, _COUNT),
    "bos_token_id": (None, _TOKEN_IDS),
    "eos_token_id": (None, _TOKEN_IDS),
    "pad_token_id": (None, (_is_int, "a token id")),
    "do_sample": (False, _SWITCH),
    "temperature": (1.0, ((lambda value: _is_real(value) and value >= 0), "a number, 0 or more")),
    "top_k": (50, _COUNT),
    "top_p": (1.0, _FRACTION),
    "repetition_penalty": (1.0, _POSITIVE),
    "no_repeat_ngram_size": (0, _COUNT),
    "min_length": (0, _COUNT),
    "max_time": (None, _POSITIVE),
    "stop_strings": (None, _STRINGS),
    "decoder_start_token_id": (None, (_is_int, "a token id")),
    "min_p": (None, _FRACTION),
    "top_h": (None, _FRACTION),
    "typical_p": (1.0, _FRACTION),
    "epsilon_cutoff": (0.0, _FRACTION),
    "eta_cutoff": (0.0, _FRACTION),
    "encoder_repetition_penalty": (1.0, _POSITIVE),
    "encoder_no_repeat_ngram_size": (0, _COUNT),
    "exponential_decay_length_penalty": (None, _LIST),
    "bad_words_ids": (None, _LIST),
    "suppress_tokens": (None, _LIST),
    "begin_suppress_tokens": (None, _LIST),
    "sequence_bias": (None, _ANY),
    "forced_bos_token_id": (None, (_is_int, "a token id")),
    "forced_eos_token_id": (None, _TOKEN_IDS),
    "guidance_scale": (None, _NUMBER),
    "watermarking_config": (None, _ANY),
    "remove_invalid_values": (False, _SWITCH),
    "renormalize_logits": (False, _SWITCH),
    "num_return_sequences": (1, _POSITIVE_INT),
    "num_beams": (1, _POSITIVE_INT),
    "length_penalty": (1.0, _NUMBER),
    "early_stopping": (False, _one_of(True, False, "never")),
    "use_cache": (True, _SWITCH),
    "output_scores": (False, _SWITCH),
    "output_logits": (False, _SWITCH),
    "return_dict_in_generate": (False, _SWITCH),
    "seed": (None, (_is_int, "a whole number")),
    "speculate": (True, _SWITCH),
    "verification": ("shared_noise", _one_of("shared_noise", "rejection")),
    "num_assistant_tokens": (None, _POSITIVE_INT),
    "num_assistant_tokens_schedule": (
        None,
        _one_of("constant", "heuristic", "heuristic_transient"),
    ),
    "assistant_confidence_threshold": (None, _FRACTION),
    "prompt_lookup_num_tokens": (None, _POSITIVE_INT),
    "max_matching_ngram_size": (None, _POSITIVE_INT),
    "assistant_early_exit": (None, _POSITIVE_INT),
    "draft_tree": (False, _SWITCH),
}
_OTHER_FILTERS = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# Keywords that mean nothing unless another setting is on.
_DEPENDENTS = {
    "do_sample=True": ("temperature", "top_k", "top_p", *_OTHER_FILTERS, "seed", "verification"),
    "num_beams above 1": ("length_penalty", "early_stopping"),
    "return_dict_in_generate=True": ("output_scores", "output_logits"),
    "prompt_lookup_num_tokens": ("max_matching_ngram_size",),
}
# Those whose code in transformers cannot take None.
_NEVER_NONE = ("num_beams", "num_return_sequences", "length_penalty", "early_stopping", "top_p")
LOOKAHEAD_KEYWORDS = (
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
)

# Values with which an unsupported keyword of transformers asks for nothing.
_NEUTRAL = {"num_beam_groups": 1, "assistant_lookbehind": 10, "target_lookbehind": 10}
# Entries of a saved config that say nothing about the text.
_BOOKKEEPING = ("transformers_version", "cache_implementation", "use_cache")
_KNOWN = vars(GenerationConfig())


def resolve_settings(
    defaults: GenerationConfig, given: GenerationConfig | None, keywords: Mapping[str, Any]
) -> Settings:
    """Keywords win over a given config, which wins over the checkpoint's."""
    settings = {name: default for name, (default, _) in _SUPPORTED.items()}
    for layer in config_entries(defaults), config_entries(given), keywords:
        # Whichever length the later layer names is the one that the caller means.
        if layer.get("max_length") is not None and layer.get("max_new_tokens") is None:
            settings["max_new_tokens"] = None
        settings |= layer
    for name, value in settings.items():
        if hasattr(value, "tolist"):
            settings[name] = value = value.tolist()
        check_setting(name, value)
    settings |= {name: _SUPPORTED[name][0] for name in _NEVER_NONE if settings[name] is None}
    _mention_idle(settings, keywords)
    if settings["temperature"] == 0:
        settings["do_sample"] = False
    samples, beams = settings["num_return_sequences"], settings["num_beams"]
    if samples > beams and (beams > 1 or not settings["do_sample"]):
        raise UsageError(
            f"num_return_sequences is {samples}. Set num_beams at least as high, or use do_sample."
        )
    return settings


def eos_ids(settings: Settings) -> list[int]:
    value = settings["eos_token_id"]
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def pad_id(settings: Settings) -> int:
    pad = settings["pad_token_id"]
    return int(next(iter(eos_ids(settings)), 0) if pad is None else pad)


def has_other_filters(settings: Settings) -> bool:
    """Whether sampling needs more than temperature, top-k and top-p."""
    names = (*_OTHER_FILTERS, "watermarking_config")
    return bool(settings["do_sample"]) and any(_is_set(name, settings[name]) for name in names)


def to_config(settings: Settings) -> GenerationConfig:
    config = GenerationConfig()
    # transformers insists that these are floats.
    floats = ("temperature", "repetition_penalty", "encoder_repetition_penalty")
    vars(config).update(
        settings | {name: settings[name] and float(settings[name]) for name in floats},
        pad_token_id=pad_id(settings),
        eos_token_id=eos_ids(settings) or None,
        stop_strings=settings["stop_strings"] or None,
        bad_words_ids=settings["bad_words_ids"] or None,
    )
    if isinstance(config.watermarking_config, dict):
        config.watermarking_config = WatermarkingConfig.from_dict(config.watermarking_config)
    return config


def fill_config(given: GenerationConfig, defaults: GenerationConfig) -> GenerationConfig:
    """A copy, with the defaults wherever it is silent."""
    config, named = copy.deepcopy(given), config_entries(given)
    for name, value in vars(defaults).items():
        is_silent = name not in named and value not in (None, _KNOWN.get(name))
        if is_silent and not name.startswith("_"):
            setattr(config, name, copy.deepcopy(value))
    return config


def _is_set(name: str, value: Any) -> bool:
    return bool(value) and value != _SUPPORTED[name][0]


def _mention_idle(settings: Settings, keywords: Mapping[str, Any]) -> None:
    switches = settings | {"num_beams": settings["num_beams"] > 1}
    for needed, names in _DEPENDENTS.items():
        for name in names if not switches[re.split("[ =]", needed)[0]] else ():
            if name in keywords and _is_set(name, settings[name]):
                logger.warning("%s has no effect without %s.", name, needed)


def check_setting(name: str, value: Any) -> None:
    if name in _SUPPORTED:
        is_valid, wanted = _SUPPORTED[name][1]
        if value is not None and not is_valid(value):
            raise UsageError(f"{name} is {value!r}. It must be {wanted}.")
        if value and name == "top_h" and name not in _KNOWN:
            raise UsageError("top_h needs transformers 5. Upgrade it, or drop top_h.")
    elif name not in _KNOWN and name != "synced_gpus":
        close = difflib.get_close_matches(name, _SUPPORTED, n=1)
        cure = f"Did you mean {close[0]}?" if close else "Remove it."
        raise UsageError(f"generate does not take {name}. {cure}")
    elif value is not None and value != _NEUTRAL.get(name, 0):
        raise UsageError(f"{name}={value!r} is not supported. Pass {name}=None.")


def config_entries(config: GenerationConfig | None) -> Settings:
    """A saved config may also hold entries of its own, which transformers passes over too."""
    return {
        name: value
        for name, value in (vars(config) if config else {}).items()
        if (name in _KNOWN or name in _SUPPORTED)
        and value not in (None, _KNOWN.get(name))
        and not name.startswith("_")
        and name not in _BOOKKEEPING
    }
