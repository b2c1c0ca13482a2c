"""The thread that runs a session's rounds, so that the event loop never has to."""

import threading

from intel_spec.environment import return_free_memory
from intel_spec.runtime.request.request import Request
from intel_spec.runtime.scheduler import Ticket
from intel_spec.runtime.session import Session
from intel_spec.runtime.stream import Deliver
from intel_spec.serving.transport.metrics import Metrics

_IDLE_SECONDS = 0.1


class Pump:
    """The owner of the thread that drives a session's scheduler for the server."""

    def __init__(self, session: Session, max_batch: int, metrics: Metrics) -> None:
        self._session, scheduler = session, session.scheduler
        scheduler.most_running = max_batch
        scheduler.on_finish = lambda each: metrics.add(each.stats, str(each.finish_reason))
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        self._has_news, self._is_stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="pump", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, request: Request, deliver: Deliver) -> Ticket:
        ticket = self._session.submit(request, deliver)
        self._has_news.set()
        return ticket

    def stop(self) -> None:
        self._is_stopping = True
        self._has_news.set()
        self._thread.join()

    def _run(self) -> None:
        scheduler = self._session.scheduler
        while not self._is_stopping:
            if scheduler.running or scheduler.waiting:
                scheduler.step()
                continue
            if not self._has_news.wait(_IDLE_SECONDS):
                return_free_memory()
                self._has_news.wait()
            self._has_news.clear()
        scheduler.cancel_all()
