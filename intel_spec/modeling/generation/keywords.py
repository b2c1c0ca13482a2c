"""The keywords of `generate`, and the values that each takes. What cannot be honoured raises."""

from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from intel_spec.errors import UsageError, spelling_cure
from intel_spec.options import (
    ANYTHING,
    FRACTION,
    NUMBER,
    POSITIVE_WHOLE,
    SWITCH,
    OptionGroup,
    one_of,
    option,
)
from intel_spec.runtime.request.defaults import OURS_ALONE
from intel_spec.runtime.request.manner import Manner
from intel_spec.runtime.request.options import TOKEN_ID, TOKEN_IDS
from intel_spec.runtime.request.request import DECLARED


@dataclass(frozen=True)
class ModelOptions(OptionGroup):
    """The keywords that the model classes take and a Request lacks."""

    refuses_idle = False

    bos_token_id: int | list[int] | None = option(None, TOKEN_IDS)
    pad_token_id: int | None = option(None, TOKEN_ID)
    decoder_start_token_id: int | None = option(None, TOKEN_ID)
    guidance_scale: float | None = option(None, NUMBER)
    watermarking_config: Any = option(None, ANYTHING)  # transformers checks it
    renormalize_logits: bool = option(False, SWITCH)
    num_return_sequences: int = option(1, POSITIVE_WHOLE)
    num_beams: int = option(1, POSITIVE_WHOLE)
    penalty_alpha: float | None = option(None, FRACTION)
    length_penalty: float = option(1.0, NUMBER, needs="num_beams")
    early_stopping: bool | str = option(False, one_of(True, False, "never"), needs="num_beams")
    use_cache: bool = option(True, SWITCH)
    output_scores: bool = option(False, SWITCH, needs="return_dict_in_generate")
    output_logits: bool = option(False, SWITCH, needs="return_dict_in_generate")
    return_dict_in_generate: bool = option(False, SWITCH)


_SUPPORTED = ModelOptions.declared() | {
    name: each for name, each in DECLARED.items() if name not in (*OURS_ALONE, *Manner.declared())
}
DEFAULTS = {name: each.default for name, each in _SUPPORTED.items()}
TRANSFORMERS_DEFAULTS = vars(GenerationConfig())

# Values with which an unsupported keyword of transformers asks for nothing.
_NEUTRAL = {"num_beam_groups": 1, "assistant_lookbehind": 10, "target_lookbehind": 10}


def check_setting(name: str, value: Any) -> None:
    if name in _SUPPORTED:
        _SUPPORTED[name].rule.check(name, value)
        if value and name == "top_h" and name not in TRANSFORMERS_DEFAULTS:
            raise UsageError("top_h needs transformers 5. Upgrade it, or drop top_h.")
    elif name not in TRANSFORMERS_DEFAULTS and name != "synced_gpus":
        raise UsageError(f"generate does not take {name}. {spelling_cure(name, _SUPPORTED)}")
    elif value is not None and value != _NEUTRAL.get(name, 0):
        raise UsageError(f"{name}={value!r} is not supported. Pass {name}=None.")
