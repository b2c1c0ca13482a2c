"""The flags of the commands that apply a chat template."""

import argparse
from typing import Any

from intel_spec.errors import UsageError


def add_chat_arguments(group: Any) -> None:
    group.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    group.add_argument("--no-think", action="store_true", help="a reasoning model answers at once")


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


def template_variables(tokenizer: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.no_think and "enable_thinking" not in str(tokenizer.chat_template):
        raise UsageError(f"{arguments.model} has no thinking to turn off. Drop --no-think.")
    return {"enable_thinking": False} if arguments.no_think else {}
