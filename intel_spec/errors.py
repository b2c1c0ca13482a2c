"""Errors that the user can put right. Each message names the cause and the cure."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

GET_AGAIN = "Export or download the model again."  # the cure for a damaged file


class IntelSpecError(Exception):
    """The base of every error that this package raises on purpose."""


class UsageError(IntelSpecError, ValueError):
    """An option or an input that cannot be honoured. `option` may name it, for a program."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class ContextError(UsageError):
    """An input that is too long for the model's context."""

    def __init__(
        self, message: str, option: str | None = None, sizes: tuple[int, int] | None = None
    ) -> None:
        """`sizes` are its tokens and the most that fit, if it was tokenized."""
        super().__init__(message, option)
        self.sizes = sizes


class ModelError(IntelSpecError, OSError):
    """A model or a bundle that cannot be found, read, converted or written."""


def summarize(error: BaseException) -> str:
    """The telling line of another library's error. OpenVINO opens its own with source paths."""
    lines = (line.strip() for line in str(error).splitlines())
    telling = [
        line for line in lines if line and not line.startswith(("Exception from", "Check '"))
    ]
    return telling[0].rstrip(".")[:300] if telling else type(error).__name__


def was_interrupted(error: BaseException | None) -> bool:
    """Lazy importers and tracers wrap a Ctrl-C in errors of their own."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


def spelling_cure(name: str, known: Iterable[str], otherwise: str = "Remove it.") -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else otherwise


@contextlib.contextmanager
def open_input(file: Path) -> Iterator[BinaryIO]:
    try:
        with file.open("rb") as handle:
            yield handle
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
