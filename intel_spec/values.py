"""The kinds of value that options take, for the exporter, the loader and `generate` alike."""

import math
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from intel_spec.errors import UsageError


@dataclass(frozen=True)
class Kind:
    wanted: str  # completes "It must be ..."
    allows: Callable[[Any], bool]
    parse: type = str  # from a flag's text
    choices: tuple[Any, ...] | None = None

    def check(self, name: str, value: Any) -> None:
        """None means that the option is not given."""
        if value is not None and not self.allows(value):
            raise UsageError(f"{name} is {value!r}. It must be {self.wanted}.")


def one_of(*choices: Any, spell: Callable[[Any], str] = repr) -> Kind:
    wanted = "one of " + ", ".join(map(spell, choices))
    return Kind(wanted, lambda value: value in choices, choices=choices)


def whole(wanted: str, allows: Callable[[Any], bool] = lambda _: True) -> Kind:
    return Kind(wanted, lambda value: _is(numbers.Integral, value) and allows(value), int)


def at_least(least: int) -> Kind:
    return whole(f"a whole number from {least} up", lambda value: value >= least)


def real(wanted: str, allows: Callable[[Any], bool] = lambda _: True) -> Kind:
    def is_allowed(value: Any) -> bool:
        return _is(numbers.Real, value) and abs(value) < math.inf and allows(value)

    return Kind(wanted, is_allowed, float)


def matching(wanted: str, pattern: str) -> Kind:
    return Kind(wanted, lambda value: bool(re.fullmatch(pattern, str(value), re.ASCII)))


def one_or_many(wanted: str, allows: Callable[[Any], bool]) -> Kind:
    def is_allowed(value: Any) -> bool:
        return all(map(allows, value if isinstance(value, list | tuple) else [value]))

    return Kind(wanted, is_allowed)


def as_builtin(value: Any) -> Any:
    """Callers also pass the numbers and arrays of numpy and torch."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


COUNT = whole("a whole number, 0 or more", lambda value: value >= 0)
POSITIVE_WHOLE = whole("a whole number above 0", lambda value: value > 0)
POSITIVE = real("a number above 0", lambda value: value > 0)
FRACTION = real("a number from 0 to 1", lambda value: 0 <= value <= 1)
