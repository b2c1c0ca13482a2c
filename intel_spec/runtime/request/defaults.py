"""A checkpoint's own defaults, and how a caller's options go over them."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.models.storage.bundle import Json, ModelFolder
from intel_spec.options import Keywords, OptionGroup
from intel_spec.runtime.request.options import SamplingOptions, SpeculationOptions
from intel_spec.runtime.request.penalties import Penalties
from intel_spec.runtime.request.request import DECLARED

logger = logging.getLogger(__name__)

# transformers knows none of these, and so passes over them in a generation config.
OURS_ALONE = ("logit_bias", "frequency_penalty", "presence_penalty", "stop_token_ids", "prediction")
# Only the model classes honour these. Each is given with the value that asks for nothing.
_NEEDS_TRANSFORMERS = {
    "guidance_scale": 1,
    "watermarking_config": None,
    "num_beams": 1,
    "penalty_alpha": 0,
}


def read_defaults(folder: ModelFolder, takes_penalties: bool = True) -> Json:
    def check(name: str, value: Any) -> None:
        if name in Penalties.declared() and not takes_penalties:
            if value not in (None, DECLARED[name].default):
                raise UsageError(f"{name} needs one token at a time.")
        elif name in DECLARED:
            DECLARED[name].rule.check(name, value)
        elif value not in (None, _NEEDS_TRANSFORMERS[name]):
            raise UsageError(f"{name} needs the model classes. Use one of those.")

    names = DECLARED.keys() - OURS_ALONE
    entries = usable_entries(folder, names | _NEEDS_TRANSFORMERS.keys(), check)
    return {name: entries[name] for name in names if entries.get(name) is not None}


def usable_entries(
    folder: ModelFolder, names: Collection[str], check: Callable[[str, Any], None]
) -> Json:
    """Reads the generation config. A value that `check` refuses must not make the model useless."""
    entries = dict(folder.generation_config)
    if entries.get("top_k") == -1:  # how vLLM says "no limit"
        entries["top_k"] = 0
    for name in entries.keys() & names:
        try:
            check(name, entries[name])
        except UsageError:
            logger.warning(
                "%s=%r in %s's generation config cannot be honoured, and is left out.",
                *(name, entries.pop(name), folder.path),
            )
    return entries


def layered(*layers: Keywords) -> Json:
    """Each layer wins over those before it."""
    options: Json = {}
    for layer in layers:
        # Whichever length the later layer names is the one that the caller means.
        if layer.get("max_length") is not None:
            options["max_new_tokens"] = None
        options |= layer
    return options


def mention_idle(options: Keywords, given: Collection[str], *others: type[OptionGroup]) -> None:
    """Warns of each given option that another would have to turn on."""
    groups: list[type[OptionGroup]] = [SamplingOptions, SpeculationOptions, *others]
    for group in groups:
        for name, needed in group.idle(options).items():
            if name in given:
                off = group.declared()[needed].default
                setting = "=True" if off is False else f" above {off}" if off else ""
                logger.warning("%s has no effect without %s%s.", name, needed, setting)
