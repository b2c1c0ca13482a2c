"""Talk with a model, over several turns."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from intel_spec.cli.decoding_arguments import add_decoding_arguments, generate_keywords
from intel_spec.cli.model_arguments import add_model_arguments, load_model
from intel_spec.errors import UsageError
from intel_spec.progress import say

_HELP = "/reset forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("conversation").add_argument
    add("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    add("--no-think", action="store_true", help="a reasoning model answers at once")
    add("--color", action="store_true", help="colour each token by who guessed it")
    add("--max-new-tokens", type=int, default=1024, metavar="N", help="default: 1024")
    add_decoding_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    keywords = generate_keywords(arguments)
    from intel_spec.cli.answers import LEGEND, Answer, summary
    from intel_spec.modeling.base import requests_for
    from intel_spec.text.tokenizer import encode_chat, load_tokenizer

    model = load_model(arguments, compile=False)
    tokenizer = load_tokenizer(model.model_save_dir, arguments.trust_remote_code)
    variables = _template_variables(tokenizer, arguments)
    start = [{"role": "system", "content": arguments.system}] if arguments.system else []
    messages = list(start)
    model.compile()
    say(_HELP + (f"\nGuessed by: {LEGEND}" if arguments.color else ""))
    for line in _lines():
        if line.strip() == "/reset":
            messages = list(start)
            say("The conversation starts again.")
            continue
        turn = {"role": "user", "content": line}
        try:
            prompt = encode_chat(tokenizer, [*messages, turn], variables)
            pair, [request] = requests_for(model, prompt, **keywords)
        except UsageError as error:
            say(f"{error} /reset forgets the earlier turns.")
            continue
        answer = Answer(pair.new_loop(), request, tokenizer)
        with contextlib.suppress(KeyboardInterrupt):
            answer.complete(echo=True, colours=arguments.color)
        messages += [turn, {"role": "assistant", "content": answer.text}]
        is_stopped = answer.generation.finish_reason == "cancelled"
        say("Stopped." if is_stopped else summary(answer.generation.stats))


def _template_variables(tokenizer: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    if not tokenizer.chat_template:
        raise UsageError(
            f"{arguments.model} has no chat template. Use a chat model, or `generate`."
        )
    if arguments.no_think and "enable_thinking" not in str(tokenizer.chat_template):
        raise UsageError(f"{arguments.model} has no thinking to turn off. Drop --no-think.")
    return {"enable_thinking": False} if arguments.no_think else {}


def _lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # line editing, where the platform has it
        import readline  # noqa: F401
    while True:
        try:
            line = input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "")
            line.encode()
        except EOFError:
            return
        except KeyboardInterrupt:
            say(f"\n{_HELP}")
        except UnicodeError:
            say("That is not valid text. Set the terminal to UTF-8.")
        else:
            if line.strip() in ("/exit", "/quit"):
                return
            if line.strip():
                yield line.removeprefix("\ufeff").removesuffix("\r")
