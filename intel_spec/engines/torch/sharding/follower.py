"""A rank that follows: it loads its share of the target, and runs each pass that it is sent."""

import os
import pickle
import queue
import sys
import threading
import traceback
from typing import Any

from intel_spec.errors import summarize


def main() -> None:
    orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
    signal = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever libraries print goes to the log
    from intel_spec.engines.torch.sharding.runner import load_share

    threading.Thread(target=_listen, args=[orders], daemon=True).start()
    arguments = orders.get()
    with signal:
        signal.write(b"joining")
    passes = load_share(int(sys.argv[1]), *arguments).passes
    while True:
        name, *arguments = orders.get()
        getattr(passes, name)(*arguments)


def _listen(orders: "queue.SimpleQueue[Any]") -> None:
    """The pipe closes however the leader ends, and this process must not outlive it."""
    try:
        while True:
            orders.put(pickle.load(sys.stdin.buffer))
    except (EOFError, pickle.UnpicklingError):
        os._exit(0)
    except Exception as error:  # an order may name what only the leader can import
        _die(error)


def _die(error: Exception) -> None:
    """The leader quotes the log's last line."""
    traceback.print_exception(error)
    print(summarize(error), file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:  # whatever it is, the ranks are now out of step
        _die(error)
