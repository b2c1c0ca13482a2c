"""A real server process on a free port of the loopback."""

import contextlib
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import uvicorn


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path
    key: str

    def __post_init__(self):
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.key}"},
            trust_env=False,
            timeout=60,
        )
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=60
        )

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.http.get("/metrics").text, re.M)
        return float(found[1]) if found else 0.0


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def listening(app):
    """Runs an application in this process, and yields its address on the loopback."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def serving(model, *flags, key="test-key"):
    command = [
        sys.executable,
        "-m",
        "intel_spec",
        "serve",
        "-m",
        model,
        "--port",
        0,
        *(("--api-key", key) if key else ()),
        *flags,
    ]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving on (\S+)/v1", log.read_text())

        try:
            yield Server(process, wait_until(address)[1], log, key or "none")
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
