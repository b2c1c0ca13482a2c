"""Runs an engine in a process of its own, and watches its memory from outside."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import psutil
from common import private_bytes
from engines import Decode, Engine, Setting

from intel_spec.bench.runs import Run

_decode: Decode


def _start(engine: Engine) -> None:
    global _decode
    _decode = engine.start()


def _run(*arguments: Any, **options: Any) -> Run:
    return _decode(*arguments, **options)


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(os.getpid).result())
        self.peak_bytes = 0  # not counting what files back
        self._call(_start, engine)

    def decode(self, prompt: list[int], limit: int, **options: Any) -> Run:
        return self._call(_run, prompt, limit, **options)

    def close(self) -> None:
        for child in self._process.children():
            child.kill()
        self._pool.shutdown()

    def _call(self, *call: Any, **options: Any) -> Any:
        future = self._pool.submit(*call, **options)
        while wait([future], timeout=0.5).not_done:
            self.peak_bytes = max(self.peak_bytes, private_bytes(self._process))
        return future.result()


@contextlib.contextmanager
def running(
    settings: Mapping[str, Setting],
) -> Iterator[tuple[dict[str, Decode], dict[Engine, Worker]]]:
    """Gives how to decode in each mode, and the workers, which modes of one engine share."""
    with contextlib.ExitStack() as stack:
        engines = dict.fromkeys(each.engine for each in settings.values())
        workers = {each: stack.enter_context(contextlib.closing(Worker(each))) for each in engines}
        modes: dict[str, Decode] = {
            name: functools.partial(workers[each.engine].decode, **each.options)
            for name, each in settings.items()
        }
        yield modes, workers
