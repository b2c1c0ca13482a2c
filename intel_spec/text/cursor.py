"""Reads a text that is still being written.

A reader is a generator that yields when it needs more. So it is written as if the text were whole,
and how the text is cut never changes its result.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Read = Generator[None, None, Result]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what its reader expects."""


class CutOffError(MalformedError):
    """The text has ended too soon."""


def before_partial(text: str, markers: Sequence[str]) -> int:
    """Where the text starts to be what may yet become a marker."""
    starts = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    return next((n for n in starts if any(m.startswith(text[n:]) for m in markers)), len(text))


class Cursor:
    """A cursor is a place in a text that may still grow."""

    def __init__(self, text: str = "", is_whole: bool = False) -> None:
        self.text, self.is_whole, self.at = text, is_whole, 0

    @property
    def rest(self) -> str:
        return self.text[self.at :]

    def feed(self, reader: Read[object], text: str, is_last: bool) -> None:
        self.text, self.is_whole = self.text + text, is_last
        next(reader, None)

    def peek(self, *options: str) -> Read[str]:
        """Gives the first of the options that comes next, or else an empty string."""
        for option in options:
            while self._may_become(option) and not self.is_whole:
                yield
            if self.text.startswith(option, self.at):
                return option
        return ""

    def take(self, *options: str) -> Read[str]:
        found = yield from self.peek(*options)
        self.at += len(found)
        return found

    def take_spaced(self, *options: str) -> Read[str]:
        yield from self.skip_space()
        return (yield from self.take(*options))

    def expect(self, *options: str) -> Read[str]:
        """Takes one of the options, after any space."""
        if found := (yield from self.take_spaced(*options)):
            return found
        raise CutOffError if any(map(self._may_become, options)) else MalformedError

    def span(self, run: re.Pattern[str]) -> Read[str]:
        """Takes the longest run of a class of characters."""
        while (found := run.match(self.text, self.at)) and found.end() == len(self.text):
            if self.is_whole:
                break
            yield
        text = found[0] if found else ""
        self.at += len(text)
        return text

    def word(self, run: re.Pattern[str]) -> Read[str]:
        """Takes a run that is not empty, and that something follows."""
        yield from self.skip_space()
        text = yield from self.span(run)
        if self.at == len(self.text):
            raise CutOffError
        if not text:
            raise MalformedError
        return text

    def skip_space(self) -> Read[str]:
        return self.span(_SPACE)

    def scan(self, markers: Sequence[str], emit: Emit) -> Read[str]:
        """Emits all before the next marker, and takes that. A marker's start at the end is left."""
        while True:
            rest = self.rest
            certain = before_partial(rest, markers)
            places = [(at, marker) for marker in markers if (at := rest.find(marker)) >= 0]
            at, marker = min(places, default=(certain, ""))
            if at > certain and not self.is_whole:
                at, marker = certain, ""
            emit(rest[:at])
            self.at += at + len(marker)
            if marker or self.is_whole:
                return marker
            yield

    def through(self, markers: Sequence[str], emit: Emit) -> Read[str]:
        if marker := (yield from self.scan(markers, emit)):
            return marker
        raise CutOffError

    def _may_become(self, option: str) -> bool:
        return len(self.text) - self.at < len(option) and option.startswith(self.rest)
