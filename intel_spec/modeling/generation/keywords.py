"""The keywords of `generate`, and the values that each takes. What cannot be honoured raises."""

from typing import Any

from transformers import GenerationConfig

from intel_spec.errors import UsageError, spelling_cure
from intel_spec.options import FRACTION, POSITIVE_WHOLE, ValueRule, one_of
from intel_spec.runtime.request import request
from intel_spec.runtime.request.defaults import OURS_ALONE
from intel_spec.runtime.request.options import NUMBER, SWITCH, TOKEN_ID, TOKEN_IDS

# Those that a Request lacks, each with its default and what a value other than None must be.
_OWN: dict[str, tuple[Any, ValueRule]] = {
    "bos_token_id": (None, TOKEN_IDS),
    "pad_token_id": (None, TOKEN_ID),
    "decoder_start_token_id": (None, TOKEN_ID),
    "guidance_scale": (None, NUMBER),
    "watermarking_config": (None, ValueRule("anything", lambda _: True)),  # transformers checks it
    "renormalize_logits": (False, SWITCH),
    "num_return_sequences": (1, POSITIVE_WHOLE),
    "num_beams": (1, POSITIVE_WHOLE),
    "penalty_alpha": (None, FRACTION),
    "length_penalty": (1.0, NUMBER),
    "early_stopping": (False, one_of(True, False, "never")),
    "use_cache": (True, SWITCH),
    "output_scores": (False, SWITCH),
    "output_logits": (False, SWITCH),
    "return_dict_in_generate": (False, SWITCH),
}
_SUPPORTED = _OWN | {
    name: (request.DEFAULTS[name], kind)
    for name, kind in request.KINDS.items()
    if name not in OURS_ALONE
}
DEFAULTS = {name: default for name, (default, _) in _SUPPORTED.items()}
TRANSFORMERS_DEFAULTS = vars(GenerationConfig())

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
