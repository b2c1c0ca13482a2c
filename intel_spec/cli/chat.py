"""Talk with a model, over several turns."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from intel_spec.cli.arguments.chat import add_chat_arguments, opening_messages, template_variables
from intel_spec.cli.arguments.decoding import add_decoding_arguments, generate_keywords
from intel_spec.cli.arguments.model import add_model_arguments, load_model
from intel_spec.errors import UsageError
from intel_spec.progress import say

_HELP = "/reset forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_chat_arguments(group := parser.add_argument_group("conversation"))
    add = group.add_argument
    add("--color", action="store_true", help="colour each token by who guessed it")
    add("--max-new-tokens", type=int, default=1024, metavar="N", help="default: 1024")
    add_decoding_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    keywords = generate_keywords(arguments)
    from intel_spec.cli.answers import LEGEND, Answer, as_chat, summary
    from intel_spec.modeling.base import requests_for
    from intel_spec.text.tokenizer import encode_chat, load_tokenizer

    model = load_model(arguments, compile=False)
    tokenizer = load_tokenizer(model.model_save_dir, arguments.trust_remote_code)
    if not tokenizer.chat_template:
        raise UsageError(
            f"{arguments.model} has no chat template. Use a chat model, or `generate`."
        )
    variables, start = template_variables(tokenizer, arguments), opening_messages(arguments)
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
        answer = Answer(pair.new_loop(), as_chat(request, tokenizer), tokenizer)
        with contextlib.suppress(KeyboardInterrupt):
            answer.complete(echo=True, colours=arguments.color)
        messages += [turn, {"role": "assistant", "content": answer.text}]
        is_stopped = answer.generation.finish_reason == "cancelled"
        say("Stopped." if is_stopped else summary(answer.generation.stats))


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
