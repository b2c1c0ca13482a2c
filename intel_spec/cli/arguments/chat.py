"""The flags of the commands that apply a chat template."""

import argparse
from typing import TYPE_CHECKING, Any

from intel_spec.errors import UsageError

if TYPE_CHECKING:
    from intel_spec.runtime.session import Session


def add_chat_arguments(group: Any) -> None:
    group.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    group.add_argument("--no-think", action="store_true", help="a reasoning model answers at once")


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


def template_variables(session: "Session", arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.no_think:
        return {}
    if not (
        (template := session.models.tokenizer.template) and template.mentions("enable_thinking")
    ):
        raise UsageError(f"{arguments.model} has no thinking to turn off. Drop --no-think.")
    return {"chat_template_kwargs": {"enable_thinking": False}}
