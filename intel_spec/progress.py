"""Progress on standard error, with the chatter of other libraries held back."""

import contextlib
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

# These write through handlers of their own, which may hold a stream from before.
_CHATTY_LOGGERS = (
    *("huggingface_hub", "nncf", "openvino.frontend.pytorch.utils", "optimum"),
    *("torch", "torch.utils.cpp_extension", "transformers"),
)
_SECONDS_BETWEEN_LINES = 10
_TIME_BAR = "{l_bar}{bar}| {n_fmt} of at most {total_fmt} s"

_bars: list[Any] = []  # those that are being drawn


def say(message: str, end: str = "\n") -> None:
    for bar in _bars:
        bar.clear()  # its next step draws it again
    print(message, end=end, file=_standard_error(), flush=True)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


@contextlib.contextmanager
def stage(title: str) -> Iterator[None]:
    say(f"{title} ...")
    started = time.perf_counter()
    with quiet():
        yield
    say(f"  done in {time.perf_counter() - started:.0f} s")


@contextlib.contextmanager
def meter(total: float | None, unit: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes what has been done since its last call.

    A terminal gets a bar, and a log gets a line from time to time.
    """
    from tqdm import tqdm

    stream, done, said = _standard_error(), 0.0, time.monotonic()
    hidden = not (stream and stream.isatty())
    looks: dict[str, Any] = {"bar_format": _TIME_BAR} if total and unit == "s" else {"unit": unit}
    with tqdm(
        total=total, unit_scale=unit == "B", leave=False, file=stream, disable=hidden, **looks
    ) as bar:

        def advance(amount: float) -> None:
            nonlocal done, said
            done += amount
            bar.update(amount)
            if hidden and time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                say(f"  {done / total:.0%}" if total else f"  {done:,.0f} {unit}")
                said = time.monotonic()

        _bars.append(bar)
        try:
            yield advance
        finally:
            _bars[:] = [each for each in _bars if each is not bar]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Lets this thread print only through `say`, `meter` and this package's loggers."""
    with contextlib.ExitStack() as stack:
        if not (own := logging.getLogger("intel_spec")).hasHandlers():
            own.addHandler(last_resort := logging.StreamHandler(_standard_error()))
            stack.callback(own.removeHandler, last_resort)
        for handler in logging.getLogger().handlers:
            handler.addFilter(only_ours := logging.Filter(own.name))
            stack.callback(handler.removeFilter, only_ours)
        for logger in map(logging.getLogger, _CHATTY_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        out, error = (stack.enter_context(_muted(each)) for each in (sys.stdout, sys.stderr))
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(error))
        yield


class _Muted:
    """Drops what one thread writes. A library may keep this stream, so it works afterwards too."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.thread: threading.Thread | None = threading.current_thread()

    def write(self, text: str) -> int:
        return len(text) if self.thread is threading.current_thread() else self.stream.write(text)

    def isatty(self) -> bool:
        """On a terminal, libraries would draw their bars from other threads."""
        return not self.thread and self.stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def _muted(stream: TextIO | None) -> Iterator[Any]:
    """A program without a console has no stream."""
    muted = stream and _Muted(stream)
    try:
        yield muted
    finally:
        if muted:
            muted.thread = None


def _standard_error() -> TextIO:
    stream: Any = sys.stderr
    while isinstance(stream, _Muted):
        stream = stream.stream
    found: TextIO = stream
    return found
