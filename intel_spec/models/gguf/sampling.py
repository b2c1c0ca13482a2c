"""Turns a GGUF file's general.sampling keys into the entries of a generation config."""

from typing import Any

from intel_spec.models.gguf.keys import Keys
from intel_spec.models.storage.bundle import Json

_PREFIX = "general.sampling"
_FILTERS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# With these values a key asks for what we do anyway. Our penalty counts the whole text.
_NEUTRAL = {"mirostat": (0,), "xtc_probability": (0,), "penalty_last_n": (-1, 0)}


def sampling_of(metadata: Json) -> tuple[Json, list[str]]:
    """Returns the entries, and the keys that have none.

    The converter drops do_sample, since llama.cpp samples at any temperature but 0.
    """
    given = Keys(metadata, _PREFIX)
    entries = {theirs: _as_typed(given.get(name)) for name, theirs in _FILTERS.items()}
    entries = {name: value for name, value in entries.items() if value is not None}
    if entries:
        entries["do_sample"] = entries.get("temperature") != 0
    if (penalty := given.get("penalty_repeat")) is not None and (
        metadata.get(f"{_PREFIX}.penalty_last_n") != 0
    ):
        entries["repetition_penalty"] = _as_typed(penalty)
    rest = [name for name, value in given.unread().items() if value not in _NEUTRAL.get(name, ())]
    return entries, [f"{_PREFIX}.{name}" for name in rest]


def _as_typed(value: Any) -> Any:
    """In 32 bits, 0.95 has become 0.949999988."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
