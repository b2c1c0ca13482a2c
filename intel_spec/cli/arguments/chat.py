"""The flags of the commands that apply a chat template."""

import argparse
from typing import TYPE_CHECKING, Any

from intel_spec.errors import UsageError

if TYPE_CHECKING:
    from intel_spec.runtime.session import Session


def add_chat_arguments(group: Any) -> None:
    group.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    group.add_argument(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="whether a reasoning model thinks before it answers (default: as its template says)",
    )
    group.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="default: an answer ends by itself"
    )


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


def thinking_flag(arguments: argparse.Namespace) -> str:
    return "--think" if arguments.think else "--no-think"


def can_switch_thinking(session: "Session") -> bool:
    template = session.models.tokenizer.template
    return bool(template and template.mentions("enable_thinking"))


def check_thinking(session: "Session", arguments: argparse.Namespace) -> None:
    if arguments.think is not None and not can_switch_thinking(session):
        raise UsageError(
            f"{arguments.model} has no thinking to switch. Drop {thinking_flag(arguments)}."
        )


def thinking_options(thinks: bool | None) -> dict[str, Any]:
    return {} if thinks is None else {"chat_template_kwargs": {"enable_thinking": thinks}}
