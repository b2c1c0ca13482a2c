"""Reads a config, and notices whatever a family has left unread."""

import math
import re
from typing import Any

from intel_spec.models.storage.bundle import Json

# These say nothing about the arithmetic of a decoding pass.
_INERT = re.compile(
    r"""_.*|.*(_token_id|dropout|pdrop|_version)|unsloth.*|transformers\.js_config|architectures
    |model_type|auto_map|(torch_)?dtype|use_cache|cache_implementation|initializer_range|name_or_path|model_name
    |pretraining_tp|is_llama_config|(original_)?max_position_embeddings|max_window_layers|id2label
    |label2id|task_specific_params|return_dict|gradient_checkpointing|attn_implementation
    |router_aux_loss_coef|router_jitter_noise|output_router_logits|neftune_noise_alpha
    # Older releases of transformers write their defaults into a nested config.
    |.*_penalty|(min|max)_length|.*ngram_size|num_beam.*|num_return_sequences|temperature|top_[kp]
    |typical_p|chunk_size_feed_forward|perceiver_config|pixel_shuffle_factor""",
    re.VERBOSE,
)
_MOST_SIZE = 1 << 20


class UndescribedError(Exception):
    """Says why a model has no description, and so goes through OpenVINO's graph."""


class Config:
    """A config's entries, each of which is checked as it is read."""

    def __init__(self, entries: Json, place: str = "config") -> None:
        self._entries, self._place = entries, place
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        """An entry that is null stays so, and only an absent one gets the default."""
        self._read.add(name)
        return self._entries.get(name, default)

    def size(self, name: str, default: int | None = None, most: int = _MOST_SIZE) -> int:
        value: Any = default if self.get(name) is None else self.get(name)
        if type(value) is not int or not 0 < value <= most:
            raise self.unknown(name)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value: Any = default if self.get(name) is None else self.get(name)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.unknown(name)
        return float(value)

    def optional(self, name: str, default: float | None = None) -> float:
        """Gives 0 for a number that is turned off."""
        return self.number(name, default) if self.get(name, default) else 0

    def each(self, name: str, default: list[Any]) -> list[Any]:
        """Reads a list that must be as long as its default."""
        values = self.get(name) or default
        if not isinstance(values, list) or len(values) < len(default):
            raise self.unknown(name)
        return values[: len(default)]

    def ignore(self, pattern: str) -> None:
        """Passes over entries that a family's own code never reads either."""
        self._read.update(filter(re.compile(pattern).fullmatch, self._entries))

    def only(self, name: str, *known: Any) -> None:
        if self.get(name) not in (None, *known):
            raise self.unknown(name)

    def unknown(self, name: str) -> UndescribedError:
        value = repr(self._entries.get(name))[:60]
        return UndescribedError(f"its family does not know {name}={value} in its {self._place}")

    def unread(self) -> Json:
        """Hands the remaining entries over to another reader."""
        rest = {name: value for name, value in self._entries.items() if name not in self._read}
        self._read.update(rest)
        return rest

    def check_all_is_read(self) -> None:
        for name, value in self._entries.items():
            is_off = value is None or value is False or value == {}
            if not (name in self._read or is_off or _INERT.fullmatch(name)):
                raise self.unknown(name)
