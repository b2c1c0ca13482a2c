"""The options of a request that are also flags. They stand apart so that --help needs no numpy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from intel_spec.decoding.settings import PIPO_THRESHOLD, Strategy
from intel_spec.options import (
    COUNT,
    FRACTION,
    POSITIVE,
    POSITIVE_WHOLE,
    SWITCH,
    OptionGroup,
    list_of,
    one_of,
    one_or_many,
    option,
    real,
    whole,
)

TOKEN_ID = whole("a token id")
TOKEN_IDS = one_or_many("a token id or a list of them", TOKEN_ID.allows)
TOKEN_LIST = list_of("a list of token ids", TOKEN_ID.allows)

_TEMPERATURE = real("a number, 0 or more", lambda value: value >= 0)
_VERIFICATIONS = one_of("shared_noise", "rejection")
_SCHEDULES = one_of("constant", "heuristic", "heuristic_transient")
_STRATEGIES = one_of(*get_args(Strategy))
_PREDICTION = list_of("text, or a list of token ids", TOKEN_ID.allows)


@dataclass(frozen=True)
class SamplingOptions(OptionGroup):
    """The options that say how the next token is picked from its scores."""

    refuses_idle = False  # a checkpoint may set filters that a greedy call does not use

    do_sample: bool = option(False, SWITCH)
    temperature: float = option(1.0, _TEMPERATURE, "0 is greedy", needs="do_sample", metavar="T")
    top_k: int = option(50, COUNT, "0 keeps every token", needs="do_sample", metavar="K")
    top_p: float = option(1.0, FRACTION, needs="do_sample", metavar="P")
    min_p: float | None = option(None, FRACTION, needs="do_sample")
    top_h: float | None = option(None, FRACTION, needs="do_sample")
    typical_p: float = option(1.0, FRACTION, needs="do_sample")
    epsilon_cutoff: float = option(0.0, FRACTION, needs="do_sample")
    eta_cutoff: float = option(0.0, FRACTION, needs="do_sample")
    seed: int | None = option(None, whole("a whole number"), needs="do_sample", metavar="SEED")
    verification: str = option(
        "shared_noise", _VERIFICATIONS, "default: shared_noise", needs="do_sample"
    )


@dataclass(frozen=True)
class SpeculationOptions(OptionGroup):
    """The options that say how an answer is guessed. None of them changes its text."""

    refuses_idle = False

    speculate: bool = option(True, SWITCH, "decode one token at a time")
    num_assistant_tokens: int | None = option(None, POSITIVE_WHOLE, "tokens to draft in a round")
    num_assistant_tokens_schedule: str | None = option(None, _SCHEDULES)
    assistant_confidence_threshold: float | None = option(
        None, FRACTION, "stop a draft below this", metavar="P"
    )
    prompt_lookup_num_tokens: int | None = option(None, POSITIVE_WHOLE, "draft from the text alone")
    max_matching_ngram_size: int | None = option(
        None, POSITIVE_WHOLE, needs="prompt_lookup_num_tokens"
    )
    assistant_early_exit: int | None = option(None, POSITIVE_WHOLE, "draft from the first N layers")
    draft_tree: bool | None = option(None, SWITCH, "check second choices too")
    prediction: Sequence[int] = option(
        (), _PREDICTION, "what the answer will resemble", metavar="TEXT"
    )


@dataclass(frozen=True)
class MannerOptions(OptionGroup):
    """The options of models that write several tokens at a time, under their makers' names."""

    denoising_steps: int | None = option(
        None, POSITIVE_WHOLE, "for each block (default: its size)", metavar="N"
    )
    remasking_strategy: Strategy = option(
        "low_confidence_dynamic", _STRATEGIES, "default: low_confidence_dynamic"
    )
    confidence_threshold: float = option(
        0.85, FRACTION, "reveal every mask above this (default: 0.85)", metavar="P"
    )
    eb_threshold: float = option(
        0.35, POSITIVE, "the most entropy to reveal in a step (default: 0.35)", metavar="NATS"
    )
    pipo_conf_threshold: float = option(
        PIPO_THRESHOLD,
        FRACTION,
        f"keep a second token from this on (default: {PIPO_THRESHOLD})",
        metavar="P",
    )
