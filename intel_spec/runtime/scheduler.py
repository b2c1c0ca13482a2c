"""Lets any number of threads share one loop.

It has no thread of its own. Whoever waits for tokens runs the next round for everybody, and the
others sleep meanwhile. So a lone caller decodes on its own thread, where Ctrl-C reaches it.
"""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from intel_spec.decoding.generation import Generation, Task
from intel_spec.decoding.loop import Loop, check_task
from intel_spec.runtime.opening.pair import Pair


@dataclass(eq=False)
class Ticket:
    """A ticket stands for a task from its arrival to its end. Its callbacks run within a round."""

    task: Task
    on_progress: Callable[[Generation], object] = lambda _: None
    on_error: Callable[[Exception], object] = lambda _: None
    generation: Generation | None = None  # once it has left the queue
    is_cancelled: bool = False  # any thread may set it
    is_done: bool = False


class Scheduler:
    """A scheduler queues tickets, and runs their rounds on the threads that wait for them."""

    def __init__(self) -> None:
        self.most_running: float = math.inf
        self.on_finish: Callable[[Generation], object] = lambda _: None
        self.waiting: deque[tuple[Ticket, Pair]] = deque()
        self.running: dict[Generation, Ticket] = {}
        self._current: tuple[Pair, Loop] | None = None
        self._changed = threading.Condition()
        self._driver: int | None = None  # the thread whose turn it is
        self._pauses = 0  # that threads wait to begin

    def submit(self, ticket: Ticket, pair: Pair) -> None:
        check_task(ticket.task, pair.limits)
        self.waiting.append((ticket, pair))

    def step(self, unless: Callable[[], object] = lambda: False) -> None:
        """Runs one round, unless another thread's rounds make that needless first."""
        with self._turn(unless, may_begin=lambda: not self._pauses) as is_mine:
            if is_mine:
                self._round()

    def cancel(self, *tickets: Ticket, waits: bool = True) -> None:
        """Without waiting, it leaves them to the end of a round that is under way."""
        for ticket in tickets:
            ticket.is_cancelled = True

        def is_settled() -> bool:
            return all(each.is_done for each in tickets) or (not waits and self._driver is not None)

        with self._turn(is_settled) as is_mine:
            if is_mine:
                self._sweep()

    def cancel_all(self) -> None:
        self.cancel(*(ticket for ticket, _ in self.waiting.copy()), *self.running.copy().values())

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """Leaves the runners and all their slots to the block."""
        with self._changed:
            self._pauses += 1
        try:
            with self._turn(lambda: False):
                if self._current:
                    self._current[1].vacate()
                yield
        finally:
            with self._changed:
                self._pauses -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def _turn(
        self, unless: Callable[[], object], may_begin: Callable[[], bool] = lambda: True
    ) -> Iterator[bool]:
        is_mine = False
        try:
            with self._changed:
                self._changed.wait_for(lambda: unless() or (self._driver is None and may_begin()))
                if is_mine := self._driver is None and not unless():
                    self._driver = threading.get_ident()
            yield is_mine
        finally:
            if is_mine:
                with self._changed:
                    self._driver = None
                    self._changed.notify_all()

    def _round(self) -> None:
        try:
            self._sweep()
            self._admit()
            if self._current and self.running:
                pair, loop = self._current
                with pair.counting(loop.active[0].stats):
                    advanced = loop.step()
                for generation in advanced:
                    self._report(generation)
            self._sweep()
        except Exception as error:  # of the pass itself, which all of them were in
            for generation in list(self.running):
                self._stop(generation, error)
        except BaseException:  # Ctrl-C may have left any of them half advanced
            for generation in list(self.running):
                self._stop(generation)
            raise

    def _admit(self) -> None:
        """A task for another draft waits until the running ones have ended."""
        while self.waiting and len(self.running) < self.most_running:
            ticket, pair = self.waiting[0]
            if not (self._current and self.running):
                self._current = pair, pair.new_loop()
            if pair is not self._current[0]:
                return
            ticket.generation = self._current[1].add(ticket.task)
            self.running[ticket.generation] = ticket
            self.waiting.popleft()

    def _sweep(self) -> None:
        for entry in self.waiting.copy():
            if entry[0].is_cancelled:
                self.waiting.remove(entry)
                entry[0].is_done = True
        for generation in [each for each, ticket in self.running.items() if ticket.is_cancelled]:
            self._stop(generation)

    def _stop(self, generation: Generation, error: Exception | None = None) -> None:
        assert self._current
        if error:
            generation.error = error
            generation.finish("error")
        self._current[1].cancel(generation)
        self._report(generation)

    def _report(self, generation: Generation) -> None:
        ticket = self.running[generation]
        if generation.finish_reason:
            self.on_finish(generation)
        if generation.error:
            ticket.on_error(generation.error)
        else:
            ticket.on_progress(generation)
        if generation.finish_reason:
            del self.running[generation]
            ticket.is_done = True
            self._current = self._current if self.running else None
