"""Parsers for the values of flags."""

import argparse
import contextlib
import math
from collections.abc import Callable


def within(least: int, most: float = math.inf) -> Callable[[str], int]:
    wanted = f"from {least} to {most}" if most < math.inf else f"above {least - 1}"

    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {wanted}")

    return parse


def name_and_value(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]
