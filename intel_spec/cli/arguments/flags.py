"""Makes flags from declared options, and parses their values."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

from intel_spec.options import OptionGroup, ValueRule, flag


def add_flags(
    place: Any, group: type[OptionGroup], *names: str, is_strict: bool = False, **changes: Any
) -> None:
    """Adds a flag for each named option to a parser, or to a part of one.

    With `is_strict` the parser itself refuses a bad value. `changes` go to `add_argument`: with
    `default=None`, a flag that is left out leaves the choice to a recipe or a checkpoint.
    """
    for name in names:
        declared = group.declared()[name]
        rule, flags = declared.rule, declared.flags or (flag(name),)
        default = changes.get("default", declared.default)
        how: dict[str, Any] = {"dest": name, "default": default, "help": declared.help}
        if rule.parse is not bool:
            usual = None if rule.parse is str else "N"
            how |= {"metavar": declared.metavar or usual, "choices": rule.choices}
            how["type"] = checked(rule) if is_strict and rule.parse is not str else rule.parse
            if default in ((), {}):
                how |= {"action": "append", "default": []}
        elif default is None:
            how["action"] = argparse.BooleanOptionalAction
        elif default:
            flags, how["action"] = (flag("no_" + name),), "store_false"
        else:
            how["action"] = "store_true"
        place.add_argument(*flags, **how | changes)


def checked(rule: ValueRule) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if rule.allows(value := rule.parse(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {rule.wanted}")

    return parse


def name_and_value(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]
