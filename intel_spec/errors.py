"""Errors that the user can put right. Each message names the cause and the cure."""


class IntelSpecError(Exception):
    """The base of every error that this package raises on purpose."""


class UsageError(IntelSpecError, ValueError):
    """An option or an input that cannot be honoured."""


class ModelError(IntelSpecError, OSError):
    """A model or a bundle that cannot be found, read, converted or written."""


def summarize(error: BaseException) -> str:
    """The telling line of another library's error. OpenVINO opens its own with source paths."""
    lines = (line.strip() for line in str(error).splitlines())
    telling = [
        line for line in lines if line and not line.startswith(("Exception from", "Check '"))
    ]
    return telling[0].rstrip(".")[:300] if telling else type(error).__name__
