"""The `intel-spec` command."""

import argparse
import gc
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from intel_spec.environment import own_version
from intel_spec.errors import IntelSpecError, was_interrupted
from intel_spec.progress import say

_COMMANDS = (
    *("export", "generate", "chat", "serve", "transcribe"),
    *("bench", "check", "devices", "selftest", "warmup", "cache"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(f"intel-spec {own_version()}")
        parser.exit()


def build_parser(wanted: str | None = None) -> argparse.ArgumentParser:
    """If a command is `wanted`, no other is imported."""
    parser = _Parser(
        prog="intel-spec",
        description="Lossless speculative decoding for Intel hardware.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"intel_spec.cli.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(50_000)  # at the default, collecting takes a sixth of the imports' time
    _prepare_console()
    argv = sys.argv[1:] if argv is None else argv
    arguments = build_parser(argv[0] if argv else None).parse_args(argv)
    logging.basicConfig(format="%(message)s")
    try:
        status: int | None = arguments.run(arguments)
        sys.stdout.flush()
    except IntelSpecError as error:
        if not was_interrupted(error):
            say(f"intel-spec: error: {error}")
            return 1
    except BrokenPipeError:  # the reader left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except BaseException as error:
        if not was_interrupted(error):
            raise
    else:
        return status or 0
    say("intel-spec: interrupted.")
    return 128 + signal.SIGINT


def _prepare_console() -> None:
    """A Windows pipe defaults to a code page that cannot hold every answer or path."""
    for stream, errors in (sys.stdout, "replace"), (sys.stderr, "backslashreplace"):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
