"""Text that is piped into a command."""

import contextlib
import io
import sys
import threading
import time

from intel_spec.progress import say
from intel_spec.text.files import read_stream

MAX_PROMPT_BYTES = 16 << 20
_PATIENCE_SECONDS = 3


class PipedText:
    """Standard input. It is watched from the start, since a pipe may be open and never written."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        self._first = b""
        self._watcher = threading.Thread(target=self._read_first_byte, daemon=True)
        self._watcher.start()

    def read(self, is_needed: bool) -> str:
        """All of it. Unless it `is_needed`, it must begin within a few seconds."""
        self._watcher.join(max(0.1, self._deadline - time.monotonic()))
        if self._watcher.is_alive() and not is_needed:
            say(
                f"Standard input stayed idle for {_PATIENCE_SECONDS} s, and is left out. "
                "To wait for a slow program, pipe the whole prompt."
            )
            return ""
        if self._watcher.is_alive():
            say("Waiting for the prompt on standard input. Or give it with -p.")
            self._watcher.join()
        if not self._first:
            return ""
        data = self._first + sys.stdin.buffer.read(MAX_PROMPT_BYTES)
        return read_stream(io.BytesIO(data), "standard input", MAX_PROMPT_BYTES)

    def _read_first_byte(self) -> None:
        # nohup opens it for writing only.
        with contextlib.suppress(OSError, ValueError):
            if sys.stdin and not sys.stdin.isatty():
                # Unbuffered, since Python cannot exit while a thread holds the buffer's lock.
                self._first = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer).read(1)
