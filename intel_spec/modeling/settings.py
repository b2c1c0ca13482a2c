"""Merges and checks the keywords of `generate`. What cannot be honoured raises."""

import difflib
import logging
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from transformers import GenerationConfig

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
}
_SAMPLING_KEYWORDS = {"temperature", "top_k", "top_p", "seed", "verification"}
LOOKAHEAD_KEYWORDS = (
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
)

# Values with which an unsupported keyword of transformers asks for nothing.
_NEUTRAL = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences", "use_cache"], 1),
    **dict.fromkeys(["typical_p", "length_penalty", "encoder_repetition_penalty"], 1),
    "guidance_scale": 1,
    "assistant_lookbehind": 10,
    "target_lookbehind": 10,
}
# Entries of a saved config that say nothing about the text.
_BOOKKEEPING = (
    "transformers_version",
    "cache_implementation",
    "use_cache",
    "decoder_start_token_id",
)


def resolve_settings(
    defaults: GenerationConfig, given: GenerationConfig | None, keywords: Mapping[str, Any]
) -> Settings:
    """Keywords win over a given config, which wins over the checkpoint's."""
    settings = {name: default for name, (default, _) in _SUPPORTED.items()}
    for layer in _entries(defaults), _entries(given), keywords:
        # Whichever length the later layer names is the one that the caller means.
        if layer.get("max_length") is not None and layer.get("max_new_tokens") is None:
            settings["max_new_tokens"] = None
        settings |= layer
    for name, value in settings.items():
        if hasattr(value, "tolist"):
            settings[name] = value = value.tolist()
        check_setting(name, value)
    if not settings["do_sample"]:
        for name in _SAMPLING_KEYWORDS & {name for name, value in keywords.items() if value}:
            logger.warning("%s has no effect without do_sample=True.", name)
    return settings


def check_setting(name: str, value: Any) -> None:
    if name in _SUPPORTED:
        is_valid, wanted = _SUPPORTED[name][1]
        if value is not None and not is_valid(value):
            raise UsageError(f"{name} is {value!r}. It must be {wanted}.")
    elif not hasattr(GenerationConfig(), name):
        close = difflib.get_close_matches(name, _SUPPORTED, n=1)
        cure = f"Did you mean {close[0]}?" if close else "Remove it."
        raise UsageError(f"generate does not take {name}. {cure}")
    elif value is not None and value != _NEUTRAL.get(name, 0):
        raise UsageError(f"{name}={value!r} is not supported. Pass {name}=None.")


def _entries(config: GenerationConfig | None) -> Settings:
    """A saved config may also hold entries of its own, which transformers passes over too."""
    known = vars(GenerationConfig())
    return {
        name: value
        for name, value in (vars(config) if config else {}).items()
        if (name in known or name in _SUPPORTED)
        and value not in (None, known.get(name))
        and not name.startswith("_")
        and name not in _BOOKKEEPING
    }
