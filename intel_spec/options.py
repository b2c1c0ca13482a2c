"""How an option is declared. Its checks, its flag and its key in a recipe derive from that."""

import functools
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from intel_spec.errors import UsageError

Keywords = Mapping[str, Any]  # values by their options' names; None means not given

MAX_DEPTH = 100  # of lists and dicts within each other

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


@dataclass(frozen=True)
class ValueRule:
    """The values that an option takes."""

    wanted: str  # completes "It must be ..."
    allows: Callable[[Any], bool]
    parse: Callable[[str], Any] = str  # from a flag's text; bool makes a switch
    choices: tuple[Any, ...] | None = None

    def check(self, name: str, value: Any) -> None:
        """None means that the option is not given."""
        if value is not None and not self.allows(value):
            raise UsageError(f"{name} is {_BRIEF.repr(value)}. It must be {self.wanted}.")


@dataclass(frozen=True)
class Option:
    """All that is declared about one option."""

    default: Any
    rule: ValueRule
    help: str | None = None  # for its flag, which is --no-NAME if the default is True
    needs: str | None = None  # another option of the group, without which this one does nothing
    metavar: str | None = None  # what --help calls the value
    section: str | None = None  # the heading above it in --help
    flags: tuple[str, ...] = ()  # if they are not the option's name with hyphens
    is_secret: bool = False  # which keeps it out of a repr


def option(default: Any, rule: ValueRule, help: str | None = None, **details: Any) -> Any:
    """Declares a field of an OptionGroup. `details` are the other fields of Option."""
    declared = Option(default, rule, help, **details)
    how: dict[str, Any] = {"metadata": {"option": declared}, "repr": not declared.is_secret}
    if isinstance(default, dict):
        return field(default_factory=default.copy, **how)
    return field(default=default, **how)


@dataclass(frozen=True)
class OptionGroup:
    """A record of options, which cannot hold a value that an option's rule refuses."""

    refuses_idle: ClassVar[bool] = True  # an option whose `needs` is unmet

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            declared.rule.check(self.spell(name), getattr(self, name))
        if self.refuses_idle:
            for name, needed in self.idle(vars(self)).items():
                name, needed = self.spell(name), self.spell(needed)
                raise UsageError(f"{name} needs {needed}. Add that, or drop it.")

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        return {each.name: each.metadata["option"] for each in fields(cls) if each.metadata}

    @staticmethod
    def spell(name: str) -> str:
        """Writes an option's name for a message."""
        return name

    @classmethod
    def among(cls, keywords: Keywords, **others: Any) -> Self:
        """Takes its own options, and leaves the rest. `others` are fields that are no options."""
        given = (name for name in cls.declared() if keywords.get(name) is not None)
        return cls(**{name: as_builtin(keywords[name]) for name in given}, **others)

    @classmethod
    def idle(cls, keywords: Keywords) -> dict[str, str]:
        """Maps each option that is set to the one that it needs, if that one is off."""
        known = cls.declared()

        def is_on(name: str) -> bool:
            value, declared = keywords.get(name), known[name]
            return bool(value) and (declared.rule.parse is bool or value != declared.default)

        needing = {name: each.needs for name, each in known.items() if each.needs}
        return {name: needs for name, needs in needing.items() if is_on(name) and not is_on(needs)}

    def given(self, *names: str) -> list[str]:
        """Lists those of these options that differ from their defaults."""
        known = self.declared()
        return [n for n in names if n in known and getattr(self, n) != known[n].default]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def one_of(*choices: Any, spell: Callable[[Any], str] = repr) -> ValueRule:
    wanted = "one of " + ", ".join(map(spell, choices))
    return ValueRule(wanted, lambda value: value in choices, choices=choices)


def whole(wanted: str, allows: Callable[[Any], bool] = lambda _: True) -> ValueRule:
    return ValueRule(wanted, lambda value: _is(numbers.Integral, value) and allows(value), int)


def at_least(least: int) -> ValueRule:
    return whole(f"a whole number from {least} up", lambda value: value >= least)


def between(least: int, most: int) -> ValueRule:
    return whole(f"a whole number from {least} to {most}", lambda value: least <= value <= most)


def real(wanted: str, allows: Callable[[Any], bool] = lambda _: True) -> ValueRule:
    def is_allowed(value: Any) -> bool:
        return _is(numbers.Real, value) and abs(value) < math.inf and allows(value)

    return ValueRule(wanted, is_allowed, float)


def matching(wanted: str, pattern: str) -> ValueRule:
    return ValueRule(wanted, lambda value: bool(re.fullmatch(pattern, str(value), re.ASCII)))


def one_or_many(wanted: str, allows: Callable[[Any], bool]) -> ValueRule:
    def is_allowed(value: Any) -> bool:
        return all(map(allows, value if isinstance(value, list | tuple) else [value]))

    return ValueRule(wanted, is_allowed)


def list_of(wanted: str, allows: Callable[[Any], bool]) -> ValueRule:
    return ValueRule(
        wanted, lambda value: isinstance(value, list | tuple) and all(map(allows, value))
    )


def pair_of(wanted: str, first: ValueRule, second: ValueRule) -> ValueRule:
    def is_allowed(value: Any) -> bool:
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        return is_pair and first.allows(value[0]) and second.allows(value[1])

    return ValueRule(wanted, is_allowed)


def check_depth(value: Any, name: str) -> None:
    """Templates, schemas, copies and messages all recurse over what they are given."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, since a caller's own objects may hold themselves.
        containers = {id(each): each for each in level if isinstance(each, dict | list | tuple)}
        if not containers:
            return
        inner = (each.values() if isinstance(each, dict) else each for each in containers.values())
        level = [item for items in inner for item in items]
    raise too_deep(name)


def too_deep(name: str) -> UsageError:
    return UsageError(f"{name} is nested over {MAX_DEPTH} levels deep. Flatten it.")


def as_builtin(value: Any) -> Any:
    """Callers also pass the numbers and arrays of numpy and torch. Collections are copied."""
    if type(value) in (list, tuple):
        return type(value)(map(as_builtin, value))
    if type(value) is dict:
        return {key: as_builtin(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(value: Any) -> list[Any]:
    """Reads an option that takes one item or several."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _is(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


ANYTHING = ValueRule("anything", lambda _: True)  # for a value that its reader checks
SWITCH = replace(one_of(True, False), parse=bool)
TEXT = ValueRule("text", lambda value: isinstance(value, str))
NUMBER = real("a number")
COUNT = whole("a whole number, 0 or more", lambda value: value >= 0)
POSITIVE_WHOLE = whole("a whole number above 0", lambda value: value > 0)
POSITIVE = real("a number above 0", lambda value: value > 0)
FRACTION = real("a number from 0 to 1", lambda value: 0 <= value <= 1)
