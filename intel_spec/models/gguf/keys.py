"""Reads a GGUF file's keys, and notices those that nothing has read."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from intel_spec.models.families.config import Config, UndescribedError
from intel_spec.models.storage.bundle import Json

# Other code reads the first four, and the others say who made the file, and how.
_KNOWN = re.compile(
    r"(general|split|tokenizer|prism\.hadamard|quantize|imatrix|mradermacher|unsloth)\."
)


class Keys(Config):
    """The keys under one prefix, each of which an error names in full."""

    def __init__(self, metadata: Json, prefix: str) -> None:
        self._prefix = f"{prefix}."
        own = (name for name in metadata if name.startswith(self._prefix))
        super().__init__({name.removeprefix(self._prefix): metadata[name] for name in own})

    def array(self, name: str, kinds: Collection[type], least: int = 1) -> list[Any]:
        values = self.get(name)
        if not isinstance(values, list) or len(values) < least:
            raise self.unknown(name)
        if values and type(values[0]) not in kinds:  # an array has one type
            raise self.unknown(name)
        return values

    def renamed(self, names: Mapping[str, str]) -> Json:
        """Gives each of these keys that is there and not 0, under its other name."""
        return {theirs: self.get(name) for name, theirs in names.items() if self.get(name)}

    def check_the_rest(self, neutral: Mapping[str, tuple[Any, ...]]) -> None:
        """An unread key must have a value that asks for nothing, which False need not be."""
        for name, value in self.unread().items():
            if value not in neutral.get(name, ()):
                raise self.unknown(name)

    def unknown(self, name: str) -> UndescribedError:
        key, value = f"{self._prefix}{name[:100]}", self._entries.get(name)
        if value is None:
            return UndescribedError(f"it lacks the key {key}")
        shown = repr(value[:20] if isinstance(value, list) else value)[:60]
        return UndescribedError(f"its key {key}={shown} cannot be honoured")


def foreign_keys(metadata: Json) -> list[str]:
    """Lists the keys that llama.cpp passes over, and to which a fork of it may give a meaning."""
    own = f"{metadata.get('general.architecture')}."
    return [name for name in metadata if not (name.startswith(own) or _KNOWN.match(name))]
