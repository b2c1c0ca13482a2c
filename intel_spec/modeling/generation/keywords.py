"""The keywords of `generate`, and the values that each takes. What cannot be honoured raises."""

from typing import Any

from transformers import GenerationConfig

from intel_spec.errors import UsageError, spelling_cure
from intel_spec.values import (
    COUNT,
    FRACTION,
    POSITIVE,
    POSITIVE_WHOLE,
    Kind,
    one_of,
    one_or_many,
    real,
    whole,
)

_SWITCH = one_of(True, False)
_NUMBER = real("a number")
_TOKEN_ID = whole("a token id")
_TOKEN_IDS = one_or_many("a token id or a list of them", _TOKEN_ID.allows)
_STRINGS = one_or_many(
    "a string or a list of them, none empty", lambda value: isinstance(value, str) and bool(value)
)
_LIST = Kind("a list", lambda value: isinstance(value, list | tuple))
_ANY = Kind("anything", lambda _: True)  # transformers checks it

# Each supported keyword, its default, and what a value other than None must be.
_SUPPORTED: dict[str, tuple[Any, Kind]] = {
    "max_new_tokens": (None, POSITIVE_WHOLE),
    "max_length": (None, POSITIVE_WHOLE),
    "min_new_tokens": (None, COUNT),
    "bos_token_id": (None, _TOKEN_IDS),
    "eos_token_id": (None, _TOKEN_IDS),
    "pad_token_id": (None, _TOKEN_ID),
    "do_sample": (False, _SWITCH),
    "temperature": (1.0, real("a number, 0 or more", lambda value: value >= 0)),
    "top_k": (50, COUNT),
    "top_p": (1.0, FRACTION),
    "repetition_penalty": (1.0, POSITIVE),
    "no_repeat_ngram_size": (0, COUNT),
    "min_length": (0, COUNT),
    "max_time": (None, POSITIVE),
    "stop_strings": (None, _STRINGS),
    "decoder_start_token_id": (None, _TOKEN_ID),
    "min_p": (None, FRACTION),
    "top_h": (None, FRACTION),
    "typical_p": (1.0, FRACTION),
    "epsilon_cutoff": (0.0, FRACTION),
    "eta_cutoff": (0.0, FRACTION),
    "encoder_repetition_penalty": (1.0, POSITIVE),
    "encoder_no_repeat_ngram_size": (0, COUNT),
    "exponential_decay_length_penalty": (None, _LIST),
    "bad_words_ids": (None, _LIST),
    "suppress_tokens": (None, _LIST),
    "begin_suppress_tokens": (None, _LIST),
    "sequence_bias": (None, _ANY),
    "forced_bos_token_id": (None, _TOKEN_ID),
    "forced_eos_token_id": (None, _TOKEN_IDS),
    "guidance_scale": (None, _NUMBER),
    "watermarking_config": (None, _ANY),
    "remove_invalid_values": (False, _SWITCH),
    "renormalize_logits": (False, _SWITCH),
    "num_return_sequences": (1, POSITIVE_WHOLE),
    "num_beams": (1, POSITIVE_WHOLE),
    "length_penalty": (1.0, _NUMBER),
    "early_stopping": (False, one_of(True, False, "never")),
    "use_cache": (True, _SWITCH),
    "output_scores": (False, _SWITCH),
    "output_logits": (False, _SWITCH),
    "return_dict_in_generate": (False, _SWITCH),
    "seed": (None, whole("a whole number")),
    "speculate": (True, _SWITCH),
    "verification": ("shared_noise", one_of("shared_noise", "rejection")),
    "num_assistant_tokens": (None, POSITIVE_WHOLE),
    "num_assistant_tokens_schedule": (None, one_of("constant", "heuristic", "heuristic_transient")),
    "assistant_confidence_threshold": (None, FRACTION),
    "prompt_lookup_num_tokens": (None, POSITIVE_WHOLE),
    "max_matching_ngram_size": (None, POSITIVE_WHOLE),
    "assistant_early_exit": (None, POSITIVE_WHOLE),
    "draft_tree": (False, _SWITCH),
}
DEFAULTS = {name: default for name, (default, _) in _SUPPORTED.items()}
TRANSFORMERS_DEFAULTS = vars(GenerationConfig())
LOOKAHEAD_KEYWORDS = (
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
)

# Values with which an unsupported keyword of transformers asks for nothing.
_NEUTRAL = {"num_beam_groups": 1, "assistant_lookbehind": 10, "target_lookbehind": 10}


def check_setting(name: str, value: Any) -> None:
    if name in _SUPPORTED:
        _SUPPORTED[name][1].check(name, value)
        if value and name == "top_h" and name not in TRANSFORMERS_DEFAULTS:
            raise UsageError("top_h needs transformers 5. Upgrade it, or drop top_h.")
    elif name not in TRANSFORMERS_DEFAULTS and name != "synced_gpus":
        raise UsageError(f"generate does not take {name}. {spelling_cure(name, _SUPPORTED)}")
    elif value is not None and value != _NEUTRAL.get(name, 0):
        raise UsageError(f"{name}={value!r} is not supported. Pass {name}=None.")
