"""Text that is piped into a command."""

import errno
import sys
import threading

from intel_spec.errors import UsageError
from intel_spec.progress import say
from intel_spec.text.files import read_stream

MAX_PROMPT_BYTES = 16 << 20
_QUIET_SECONDS = 1
_WAITING = "Waiting for standard input to end. If no text is to come, close it, as </dev/null does."


def read_piped() -> str:
    """Gives all of standard input, however long it takes, unless that is a terminal."""
    if not sys.stdin or sys.stdin.isatty() or not sys.stdin.readable():
        return ""
    notice = threading.Timer(_QUIET_SECONDS, say, [_WAITING])
    notice.start()
    try:
        return read_stream(sys.stdin.buffer, "standard input", MAX_PROMPT_BYTES)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup opens it for writing only
            return ""
        raise UsageError(f"Cannot read standard input: {error.strerror}. Try again.") from None
    finally:
        notice.cancel()
