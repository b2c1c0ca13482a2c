"""Answer a prompt, or a file of them."""

import argparse
from pathlib import Path
from typing import Any

from intel_spec.cli.arguments.chat import add_chat_arguments, opening_messages, template_variables
from intel_spec.cli.arguments.decoding import add_decoding_arguments, generate_keywords
from intel_spec.cli.arguments.model import add_model_arguments, load_model
from intel_spec.cli.piped import MAX_PROMPT_BYTES, PipedText
from intel_spec.errors import UsageError
from intel_spec.progress import say
from intel_spec.text.files import read_text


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
    add("--raw", action="store_true", help="do not apply the chat template")
    add_chat_arguments(group)
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--json", action="store_true", help="print one JSON object in place of the stream")
    add_decoding_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    (_answer_file if arguments.prompts else _answer_one)(arguments, generate_keywords(arguments))


def _answer_one(arguments: argparse.Namespace, keywords: dict[str, Any]) -> None:
    piped = PipedText()
    given = _given_prompt(arguments)
    text = given or _checked(piped.read(is_needed=True), arguments)
    from intel_spec.cli.answers import Answer, describe, summary
    from intel_spec.text.tokenizer import load_tokenizer

    model = load_model(arguments)
    if given and (more := piped.read(is_needed=False)).strip():
        text += "\n\n" + _checked(more, arguments)
    tokenizer = load_tokenizer(model.model_save_dir, arguments.trust_remote_code)
    messages = [{"role": "user", "content": text}]
    pair, request = _request(model, tokenizer, messages, False, arguments, keywords)
    answer = Answer(pair.new_loop(), request, tokenizer)
    try:
        with pair.counting(answer.generation.stats):
            answer.complete(echo=not arguments.json)
    finally:
        if arguments.json and not answer.generation.error:
            print(answer.to_json())
    say(f"Ran on {describe(model.engine)}.\n{summary(answer.generation.stats)}")


def _answer_file(arguments: argparse.Namespace, keywords: dict[str, Any]) -> None:
    from intel_spec.cli.answers import answer_all, describe
    from intel_spec.text.dataset import read_prompt_file
    from intel_spec.text.tokenizer import load_tokenizer

    entries = read_prompt_file(arguments.prompts)
    model, requests = load_model(arguments), []
    tokenizer = load_tokenizer(model.model_save_dir, arguments.trust_remote_code)
    for entry in entries:  # a bad one should not come to light an hour in
        messages = [{"role": role, "content": content} for role, content in entry.messages]
        try:
            pair, request = _request(model, tokenizer, messages, entry.is_text, arguments, keywords)
        except UsageError as error:
            raise UsageError(f"{entry.place}: {error}") from None
        requests.append(request)
    for answer in answer_all(pair.new_loop(), requests, tokenizer):
        print(answer.to_json(), flush=True)
    say(f"Answered {len(entries)} prompts on {describe(model.engine)}.")


def _request(
    model: Any,
    tokenizer: Any,
    messages: list[dict[str, str]],
    is_text: bool,
    arguments: argparse.Namespace,
    keywords: dict[str, Any],
) -> tuple[Any, Any]:
    from intel_spec.cli.answers import as_chat
    from intel_spec.modeling.base import requests_for
    from intel_spec.text.tokenizer import encode_chat

    if is_text or arguments.raw or not tokenizer.chat_template:
        if arguments.system or arguments.no_think:
            flag = "--system" if arguments.system else "--no-think"
            raise UsageError(f"{flag} needs a chat template, and this prompt gets none. Drop it.")
        text = "\n".join(message["content"] for message in messages)
        pair, [request] = requests_for(model, tokenizer.encode(text, verbose=False), **keywords)
        return pair, request
    variables = template_variables(tokenizer, arguments)
    prompt = encode_chat(tokenizer, opening_messages(arguments) + messages, variables)
    pair, [request] = requests_for(model, prompt, **keywords)
    return pair, as_chat(request, tokenizer)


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
