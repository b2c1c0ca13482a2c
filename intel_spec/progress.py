"""Progress on standard error, with the chatter of other libraries held back."""

import contextlib
import logging
import sys
import time
import warnings
from collections.abc import Iterator

_CHATTY_LOGGERS = (
    *("nncf", "openvino.frontend.pytorch.utils", "optimum"),
    *("torch", "torch.utils.cpp_extension", "transformers"),
)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def stage(title: str) -> Iterator[None]:
    say(f"{title} ...")
    started = time.perf_counter()
    with _quiet():
        yield
    say(f"  done in {time.perf_counter() - started:.0f} s")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # NNCF draws its bars on standard output, which is for results.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, _CHATTY_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
