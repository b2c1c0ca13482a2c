"""Talk with a model, over several turns."""

import argparse

from intel_spec.cli.arguments.chat import add_chat_arguments, check_thinking
from intel_spec.cli.arguments.decoding import add_decoding_arguments, generate_keywords
from intel_spec.cli.arguments.model import add_model_arguments, open_session
from intel_spec.errors import UsageError
from intel_spec.progress import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_chat_arguments(group := parser.add_argument_group("conversation"))
    group.add_argument("--color", action="store_true", help="colour each token by who guessed it")
    add_decoding_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    keywords = generate_keywords(arguments)
    from intel_spec.cli.terminal.answers import LEGEND
    from intel_spec.cli.terminal.conversation import EXITS, Conversation
    from intel_spec.cli.terminal.keyboard import typed_messages

    session = open_session(arguments, compile=False)
    if not session.models.tokenizer.template:
        raise UsageError(
            f"{arguments.model} has no chat template. Use a chat model, or `generate`."
        )
    check_thinking(session, arguments)
    session.requests.build([0], keywords)  # which loads the models, and refuses a bad flag now
    conversation = Conversation(
        session, arguments.system, arguments.think, keywords, arguments.color
    )
    say("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
    if arguments.color:
        say(f"Guessed by: {LEGEND}")
    for message in typed_messages():
        if message.rstrip() in EXITS:
            return
        conversation.take(message)
