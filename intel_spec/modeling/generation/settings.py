"""Merges a call's keywords with the generation configs, and reads the result."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, WatermarkingConfig

from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.modeling.generation.keywords import (
    DEFAULTS,
    TRANSFORMERS_DEFAULTS,
    ModelOptions,
    check_setting,
)
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.options import as_builtin, as_list
from intel_spec.runtime.request.defaults import layered, mention_idle, usable_entries
from intel_spec.runtime.request.stopping import Stopping

Settings = dict[str, Any]

_DEFAULT_NEW_TOKENS = 20  # as in transformers
# Those whose code in transformers cannot take None.
_NEVER_NONE = ("num_beams", "num_return_sequences", "length_penalty", "early_stopping", "top_p")
# Entries of a saved config that say nothing about the text.
_BOOKKEEPING = ("transformers_version", "cache_implementation", "use_cache")


def resolve_settings(
    defaults: GenerationConfig, given: GenerationConfig | None, keywords: Mapping[str, Any]
) -> Settings:
    """Keywords win over a given config, which wins over the checkpoint's."""
    settings = layered(DEFAULTS, config_entries(defaults), config_entries(given), keywords)
    for name, value in settings.items():
        settings[name] = as_builtin(value)
        check_setting(name, settings[name])
    settings |= {name: DEFAULTS[name] for name in _NEVER_NONE if settings[name] is None}
    if is_contrastive(settings):  # where top_k counts the candidates
        keywords = {name: value for name, value in keywords.items() if name != "top_k"}
    elif keywords.get("penalty_alpha"):
        raise UsageError("penalty_alpha needs a top_k above 1, no sampling and no beams. Drop it.")
    mention_idle(settings, keywords, ModelOptions)
    if settings["temperature"] == 0:
        settings["do_sample"] = False
    samples, beams = settings["num_return_sequences"], settings["num_beams"]
    if samples > beams and (beams > 1 or not settings["do_sample"]):
        raise UsageError(
            f"num_return_sequences is {samples}. Set num_beams at least as high, or use do_sample."
        )
    return settings


def is_contrastive(settings: Settings) -> bool:
    is_greedy = settings["num_beams"] == 1 and not settings["do_sample"]
    return bool(settings["penalty_alpha"]) and is_greedy and (settings["top_k"] or 0) > 1


def read_generation_config(folder: ModelFolder) -> GenerationConfig:
    try:
        return GenerationConfig.from_dict(usable_entries(folder, config_names(), check_setting))
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"{folder.path}'s generation config is not valid ({summarize(error)}). Correct it."
        ) from error


def max_new_tokens(length: int, settings: Settings) -> int:
    return Stopping.among(settings).new_tokens(length, _DEFAULT_NEW_TOKENS)


def eos_ids(settings: Settings) -> list[int]:
    return as_list(settings["eos_token_id"])


def pad_id(settings: Settings) -> int:
    pad = settings["pad_token_id"]
    return int(next(iter(eos_ids(settings)), 0) if pad is None else pad)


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
        is_silent = name not in named and value not in (None, TRANSFORMERS_DEFAULTS.get(name))
        if is_silent and not name.startswith("_"):
            setattr(config, name, copy.deepcopy(value))
    return config


def config_entries(config: GenerationConfig | None) -> Settings:
    """A saved config may also hold entries of its own, which transformers passes over too."""
    names = config_names()
    return {
        name: value
        for name, value in (vars(config) if config else {}).items()
        if name in names and value not in (None, TRANSFORMERS_DEFAULTS.get(name))
    }


def config_names() -> set[str]:
    names = {*TRANSFORMERS_DEFAULTS, *DEFAULTS} - {*_BOOKKEEPING}
    return {name for name in names if not name.startswith("_")}
