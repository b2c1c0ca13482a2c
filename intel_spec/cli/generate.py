"""Answer a prompt, or a file of them."""

import argparse
import itertools
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

from intel_spec.cli.arguments.chat import (
    add_chat_arguments,
    check_thinking,
    opening_messages,
    thinking_flag,
    thinking_options,
)
from intel_spec.cli.arguments.decoding import add_decoding_arguments, generate_keywords
from intel_spec.cli.arguments.model import add_model_arguments, open_session
from intel_spec.cli.terminal.piped import MAX_PROMPT_BYTES, read_piped
from intel_spec.errors import UsageError
from intel_spec.progress import say
from intel_spec.text.files import read_text

if TYPE_CHECKING:
    from intel_spec.runtime.request.request import Request
    from intel_spec.runtime.session import Session
    from intel_spec.text.prompts.entries import Entry

_AT_ONCE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    group = parser.add_argument_group("prompt and answer")
    add = group.add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", help="piped text follows it, or stands alone")
    add("--prompt-file", type=Path, metavar="FILE", help="a text file that holds one prompt")
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="text, JSON or CSV; prints a JSON line for each",
    )
    add = group.add_argument
    add(
        "--image",
        action="append",
        type=Path,
        default=[],
        metavar="FILE",
        help="for a model that sees; may be repeated",
    )
    add("--raw", action="store_true", help="do not apply the chat template")
    add_chat_arguments(group)
    add("--json", action="store_true", help="print one JSON object in place of the stream")
    add_decoding_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    (_answer_file if arguments.prompts else _answer_one)(arguments, generate_keywords(arguments))


def _answer_one(arguments: argparse.Namespace, keywords: dict[str, Any]) -> None:
    given = _given_prompt(arguments)
    text = given or _checked(read_piped(), arguments)
    from intel_spec.cli.terminal.answers import as_json, describe, echo, mention_cut, summary
    from intel_spec.text.prompts.entries import Entry

    session = open_session(arguments)
    if given and (more := read_piped()).strip():
        text += "\n\n" + _checked(more, arguments)
    request = _request(session, Entry((("user", text),)), arguments, keywords)
    stream = session.start(request)
    if arguments.json:
        try:
            stream.complete()
        except KeyboardInterrupt:
            print(as_json(stream.answer, session.engine))
            raise
        print(as_json(stream.answer, session.engine))
    else:
        echo(stream)
    mention_cut(stream.answer, request)
    say(f"Ran on {describe(session.engine)}.\n{summary(stream.answer.stats)}")


def _answer_file(arguments: argparse.Namespace, keywords: dict[str, Any]) -> None:
    from intel_spec.cli.terminal.answers import as_json, describe
    from intel_spec.text.prompts.dataset import read_prompt_file

    entries = read_prompt_file(arguments.prompts)
    session, requests = open_session(arguments), []
    for entry in entries:  # a bad one should not come to light an hour in
        try:
            requests.append(_request(session, entry, arguments, keywords))
        except UsageError as error:
            raise UsageError(f"{entry.place}: {error}") from None
    streams = map(session.start, requests)
    running, cut = deque(itertools.islice(streams, _AT_ONCE)), 0
    while running:
        print(as_json(answer := running.popleft().complete(), session.engine), flush=True)
        cut += answer.finish_reason == "length"
        running.extend(itertools.islice(streams, 1))
    say(f"Answered {len(entries)} prompts on {describe(session.engine)}.")
    if cut:
        say(f'A limit cut {cut} of the answers, whose finish_reason is "length".')


def _request(
    session: "Session", entry: "Entry", arguments: argparse.Namespace, keywords: dict[str, Any]
) -> "Request":
    prompt = entry.as_prompt(bool(session.models.tokenizer.template) and not arguments.raw)
    if not isinstance(prompt, str):
        check_thinking(session, arguments)
        last = dict[str, Any](prompt[-1])
        if images := [{"type": "image", "path": file} for file in arguments.image]:
            last["content"] = [*images, {"type": "text", "text": last["content"]}]
        messages = [*opening_messages(arguments), *prompt[:-1], last]
        return session.requests.build(messages, keywords | thinking_options(arguments.think))
    for flag, is_given in (
        ("--system", arguments.system),
        ("--image", arguments.image),
        (thinking_flag(arguments), arguments.think is not None),
    ):
        if is_given:
            raise UsageError(f"{flag} needs a chat template, and this prompt gets none. Drop it.")
    return session.requests.build(prompt, keywords)


def _given_prompt(arguments: argparse.Namespace) -> str:
    """The prompt of -p or --prompt-file, if there is one."""
    if arguments.prompt_file:
        return _checked(read_text(arguments.prompt_file, MAX_PROMPT_BYTES), arguments)
    if arguments.prompt in (None, "-"):
        return ""
    _checked(prompt := str(arguments.prompt), arguments)
    return prompt


def _checked(text: str, arguments: argparse.Namespace) -> str:
    """Without the line break that ends a file, unless the prompt is raw."""
    if not text.strip():
        raise UsageError(
            "The prompt is empty. Give some text with -p, in a file or through a pipe."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("The prompt is not valid text. Pass it as UTF-8.") from None
    return text if arguments.raw else text.rstrip("\n")
