"""The Windows Python that `make test-windows` has installed, under Debian 13's Wine."""

import os
import subprocess
from pathlib import Path

BUILD = Path("build").resolve()
PYTHON = BUILD / "windows/python"


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


def start(*arguments, cache, **variables):
    """Windows takes no file or terminal of Linux's as a standard stream, so all three are pipes."""
    variables |= {
        "INTEL_SPEC_CACHE": on_windows(cache),
        "WINEPREFIX": str(BUILD / "windows/prefix"),
        "WINEPATH": on_windows(PYTHON / "Library/bin"),
        "WINEDEBUG": "-all",
        # numpy needs Microsoft's own C library, which comes with Python.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe,mscoree,mshtml=d",
        "XDG_RUNTIME_DIR": str(BUILD / "windows"),
        "LC_ALL": "C.UTF-8",
    }
    script = f'mount --bind "{BUILD}/trixie/usr" /usr && exec /usr/lib/wine/wine64 "$@"'
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        "-",
        PYTHON / "python.exe",
    ]
    command += [on_windows(each) if isinstance(each, Path) else str(each) for each in arguments]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # In the clone, Python would import that in place of the wheel.
    return subprocess.Popen(
        command, cwd=PYTHON, env=os.environ | variables, encoding="utf-8", **pipes
    )


def run(*arguments, typed="", **options):
    """Gives the status, the output and the messages."""
    process = start(*arguments, **options)
    streams = process.communicate(typed, timeout=3000)
    return process.returncode, *streams
