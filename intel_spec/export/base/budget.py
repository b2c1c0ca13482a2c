"""Holds work to a time, on a machine of any speed and for a model of any size."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

Item = TypeVar("Item")

clock = time.monotonic


class OutOfTime(BaseException):
    """It passes through code that catches errors, as a Ctrl-C does."""


@dataclass(frozen=True)
class Budget:
    """A budget is the moment by which some work must end."""

    end: float
    on_tick: Callable[[], None]  # called whenever the time is looked at

    @classmethod
    def of(cls, seconds: float, advance: Callable[[float], None]) -> "Budget":
        """`advance` is told of each second that has passed."""
        counted = clock()

        def on_tick() -> None:
            nonlocal counted
            if passed := int(clock() - counted):
                counted += passed
                advance(passed)

        return cls(clock() + seconds, on_tick)

    @property
    def left(self) -> float:
        self.on_tick()
        return self.end - clock()

    def part(self, share: float) -> "Budget":
        """Gives a share of what is left. What a part does not use goes to later ones."""
        return Budget(clock() + share * self.left, self.on_tick)

    def require(self, seconds: float = 0) -> None:
        if seconds >= self.left:
            raise OutOfTime

    def paced(self, items: Iterable[Item], first: float) -> Iterator[Item]:
        """Yields while the time allows. The first takes `first`, and each as long as the last."""
        seconds = first
        for number, item in enumerate(items):
            if number and seconds >= self.left:
                return
            self.require(0 if number else seconds)
            started = clock()
            yield item
            seconds = clock() - started

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Ends work of unknown length, such as loading, at its next call into this package.

        It watches calls as a profiler does, so nothing should be timed inside it.
        """

        def watch(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and _can_stop_at(frame):
                self.require()

        self.require()
        if math.isinf(self.end) or sys.getprofile():  # a real profiler keeps its place
            yield
            return
        sys.setprofile(watch)
        try:
            yield
        finally:
            sys.setprofile(None)


def _can_stop_at(frame: FrameType) -> bool:
    """Other libraries, and whatever cleans up, run to their ends."""
    name, caller = frame.f_code.co_name, frame.f_back.f_code.co_name if frame.f_back else ""
    is_ours = str(frame.f_globals.get("__name__")).startswith("intel_spec.")
    return is_ours and not name.startswith("__") and caller != "__exit__"
