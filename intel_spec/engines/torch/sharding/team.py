"""The processes that follow this one. If any of them ends, all do."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, TypeVar

from intel_spec.errors import IntelSpecError, ModelError, summarize

T = TypeVar("T")

_FOLLOWER = "intel_spec.engines.torch.sharding.follower"
_OWN_CARD = "HLS_MODULE_ID"  # which Gaudi's bridge sets, and would not set again
_GRACE_SECONDS = 3  # for a follower's death to explain a failure here


class Team:
    """This process works on a thread of its own.

    So Ctrl-C cannot leave the others halfway through a pass, and a card that waits for a dead
    rank cannot hold up the caller.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.end: Future[ModelError | None] = Future()  # what has ended it, unless it was closed
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._jobs: queue.SimpleQueue[tuple[bytes, Callable[[], Any], Future[Any]] | None]
        self._jobs, self._closing = queue.SimpleQueue(), threading.Lock()
        self.followers = [self._start(number) for number in range(1, count)]
        threading.Thread(target=self._work, daemon=True).start()
        for number in range(1, count):
            threading.Thread(target=self._watch, args=[number], daemon=True).start()

    @property
    def store(self) -> Path:
        return Path(self._folder.name, "store")

    def run(self, order: object, own_part: Callable[[], T]) -> T:
        """Sends the order to every follower, and does this rank's part of it."""
        job: Future[Any] = Future()
        self._jobs.put((pickle.dumps(order), own_part, job))
        wait([job, self.end], return_when=FIRST_COMPLETED)
        if job.done():
            result: T = job.result()
            return result
        raise self.end.result() or ModelError("This model is closed. Load it again.")

    def await_followers(self) -> None:
        """Each closes its output once it is about to join. Without that, joining could hang."""
        for follower in self.followers:
            if not (follower.stdout and follower.stdout.read()):
                raise ConnectionError("a follower has not started")

    def close(self, error: ModelError | None = None) -> None:
        if not self._closing.acquire(blocking=False):  # only the first cause is the true one
            return
        for follower in self.followers:
            follower.kill()
        for follower in self.followers:
            follower.wait()
        self._jobs.put(None)
        self._folder.cleanup()
        self.end.set_result(error)

    def _start(self, number: int) -> "subprocess.Popen[bytes]":
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        variables.pop(_OWN_CARD, None)
        with self._log(number).open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", _FOLLOWER, str(number)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=variables,
                start_new_session=True,  # out of the reach of Ctrl-C
            )

    def _log(self, number: int) -> Path:
        return Path(self._folder.name, f"{number}.log")

    def _work(self) -> None:
        while job := self._jobs.get():
            self._do(*job)
            del job  # or it would keep the model alive

    def _do(self, order: bytes, own_part: Callable[[], Any], job: "Future[Any]") -> None:
        try:
            for follower in self.followers:
                assert follower.stdin
                follower.stdin.write(order)
                follower.stdin.flush()
            job.set_result(own_part())
        except IntelSpecError as error:
            job.set_exception(error)
            self._fail(0, summarize(error))
        except Exception as error:  # whatever it is, the ranks are now out of step
            if not wait([self.end], _GRACE_SECONDS).done:
                self._fail(0, summarize(error))

    def _watch(self, number: int) -> None:
        status = self.followers[number - 1].wait()
        if status < 0:
            return self._fail(number, f"it got {signal.Signals(-status).name}")
        with contextlib.suppress(OSError):  # the folder goes once the team is closed
            lines = self._log(number).read_text(errors="replace").strip().splitlines()
            self._fail(number, lines[-1].rstrip(".") if lines else f"its status is {status}")
        return None

    def _fail(self, number: int, cause: str) -> None:
        self.close(
            ModelError(
                f"Rank {number} of {self.count} has ended ({cause}), so the others were stopped "
                "too. Check the memory of the host and of its card, and load the model again."
            )
        )
