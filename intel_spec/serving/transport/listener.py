"""Runs the application in this process, with uvicorn."""

import gc
import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from intel_spec.errors import UsageError
from intel_spec.progress import say


def reserve(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is known at once. It does not listen yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # where it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "not a host name"
        raise UsageError(
            f"Cannot listen on {host}:{port} ({reason}). Choose another --host or --port."
        ) from None
    return listener


def announce(host: str, port: int, has_page: bool = False) -> None:
    name = f"[{host}]" if ":" in host else host
    if has_page:
        say(f"To chat in a browser, open http://{name}:{port}/")
    say(f"Serving on http://{name}:{port}/v1")


def serve(app: FastAPI, listener: socket.socket, drain_seconds: int) -> None:
    """On SIGTERM or Ctrl-C it takes no more requests, and finishes those that it has."""
    config = uvicorn.Config(
        app, log_level="warning", timeout_graceful_shutdown=drain_seconds, ws="none"
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, which would make that look like a crash.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, server.handle_exit)
    gc.freeze()  # collections then skip the libraries, and can be frequent again
    gc.set_threshold(2000)
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    announce(host, port, app.state.has_page)
    server.run([listener])
