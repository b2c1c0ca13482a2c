"""An answer as it is being written."""

from collections import deque
from collections.abc import Callable
from typing import Self

from intel_spec.runtime.answer import Answer, Delta
from intel_spec.runtime.scheduler import Scheduler, Ticket

Deliver = Callable[[list[Delta] | Exception], object]  # gets each round's deltas, or the error


class Stream:
    """A stream yields a Delta for each token. Closing it, or dropping it, ends the answer."""

    def __init__(self, scheduler: Scheduler, submit: Callable[[Deliver], Ticket]) -> None:
        self.answer = Answer()  # all that has been yielded
        self._scheduler = scheduler
        self._ticket: Ticket | None = None
        events = self._events = deque[Delta | Exception]()
        self._ticket = submit(lambda new: events.extend(new if isinstance(new, list) else [new]))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        events, ticket = self._events, self._ticket
        while ticket and not (events or ticket.is_done):
            self._scheduler.step(unless=lambda: events or ticket.is_done)
        if not events:
            self.answer.finish_reason = self.answer.finish_reason or "cancelled"
            raise StopIteration
        if isinstance(delta := events.popleft(), Exception):
            raise delta
        self.answer.extend(delta)
        if delta.finish_reason and ticket and ticket.generation:
            ticket.generation.warn_if_cut()
        return delta

    def complete(self) -> Answer:
        """Runs to the end. If that is interrupted, `answer` still holds what was written."""
        with self:
            deque(self, maxlen=0)
        return self.answer

    def close(self) -> None:
        """Frees the answer's slot. `answer` gains the tokens that were written and not yielded."""
        if self._ticket:
            self._scheduler.cancel(self._ticket)
        while self._events:
            if isinstance(delta := self._events.popleft(), Delta):
                self.answer.extend(delta)
        self.answer.finish_reason = self.answer.finish_reason or "cancelled"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._ticket:  # a collection can come in the middle of a round, so this must not wait
            self._scheduler.cancel(self._ticket, waits=False)
