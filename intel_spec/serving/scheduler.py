"""The thread that drives the loop for every request."""

import ctypes
import logging
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from intel_spec.decoding.generation import Generation
from intel_spec.decoding.loop import Loop
from intel_spec.serving.choice import Choice, Delta
from intel_spec.serving.metrics import Metrics

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1


@dataclass(eq=False)
class Job:
    choices: list[Choice]
    deliver: Callable[[Delta | Exception], object]  # called on the scheduler's thread
    is_cancelled: bool = False  # any thread may set it


class Scheduler:
    def __init__(self, loop: Loop, max_batch: int, metrics: Metrics) -> None:
        self._loop, self._max_batch, self._metrics = loop, max_batch, metrics
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._waiting: deque[tuple[Job, Choice]] = deque()
        self._running: dict[Generation, tuple[Job, Choice]] = {}
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._take_arrivals():
            try:
                self._round()
            except Exception as error:  # the pass itself, which all of them were in
                logger.exception("A pass failed.")
                for job, _ in list(self._running.values()):
                    _fail(job, error)
                self._sweep()
            self._metrics.running.set(len(self._running))
            self._metrics.waiting.set(len(self._waiting))
        self._loop.close()

    def _take_arrivals(self) -> bool:
        """Sleeps while there is nothing to do. False means stop."""
        while not (self._arrivals.empty() and (self._running or self._waiting)):
            try:
                job = self._arrivals.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                _return_free_memory()
                job = self._arrivals.get()
            if job is None:
                return False
            self._waiting.extend((job, choice) for choice in job.choices)
        return True

    def _round(self) -> None:
        self._sweep()
        while self._waiting and len(self._running) < self._max_batch:
            job, choice = self._waiting.popleft()
            generation = self._loop.add(choice.request())
            self._running[generation], choice.stats = (job, choice), generation.stats
        for generation in self._loop.step() if self._running else ():
            job, choice = self._running[generation]
            try:
                if generation.error:
                    raise generation.error
                delta = choice.take_delta(generation.finish_reason)
            except Exception as error:  # its own, which the others need not share
                _fail(job, error)
                continue
            if generation.finish_reason:
                self._retire(generation)
            if delta:
                job.deliver(delta)

    def _sweep(self) -> None:
        self._waiting = deque(entry for entry in self._waiting if not entry[0].is_cancelled)
        for generation in [each for each, (job, _) in self._running.items() if job.is_cancelled]:
            self._loop.cancel(generation)
            self._retire(generation)

    def _retire(self, generation: Generation) -> None:
        del self._running[generation]
        self._metrics.add(generation.stats, str(generation.finish_reason))


def _return_free_memory() -> None:
    """Passes of many sizes leave holes in the heap, which glibc would keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _fail(job: Job, error: Exception) -> None:
    if not job.is_cancelled:
        job.is_cancelled = True
        job.deliver(error)
