"""Tells the log, once, of each thing that clients ask for and do not get as they asked."""

import logging
import threading
from collections.abc import Iterable

from intel_spec.serving.transport.options import MAX_NOTICES

logger = logging.getLogger(__name__)

_said: set[tuple[str, str]] = set()
_lock = threading.Lock()


def mention(matter: str, names: Iterable[str]) -> None:
    """Writes one line, with the names that are new. Clients choose them, so they are bounded."""
    new = []
    with _lock:
        for name in names:
            if len(_said) >= MAX_NOTICES:
                break
            if (entry := (matter, repr(name[:100]))) not in _said:
                _said.add(entry)
                new.append(entry[1])
        ending = " The log will name no more." if len(_said) >= MAX_NOTICES else ""
    if new:
        logger.warning("%s: %s.%s", matter, ", ".join(new), ending)
