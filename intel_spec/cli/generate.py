"""Answer a prompt, or a file of them."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from intel_spec.cli.decoding_arguments import add_decoding_arguments, generate_keywords
from intel_spec.cli.model_arguments import add_model_arguments, load_model
from intel_spec.errors import UsageError
from intel_spec.progress import say
from intel_spec.text.files import read_stream, read_text

_MAX_PROMPT_BYTES = 16 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    group = parser.add_argument_group("prompt and answer")
    add = group.add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", help="default: standard input")
    add("--prompt-file", type=Path, metavar="FILE", help="a text file that holds one prompt")
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines; prints a JSON line for each")
    add = group.add_argument
    add("--raw", action="store_true", help="do not apply the chat template")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--json", action="store_true", help="print one JSON object in place of the stream")
    add_decoding_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.prompts:
        _answer_file(arguments, generate_keywords(arguments))
    else:
        _answer_one(arguments, _read_prompt(arguments), generate_keywords(arguments))


def _answer_one(arguments: argparse.Namespace, text: str, keywords: dict[str, Any]) -> None:
    from intel_spec.cli.answers import Answer, summary
    from intel_spec.modeling.base import requests_for
    from intel_spec.text.tokenizer import encode_prompt, load_tokenizer

    model = load_model(arguments)
    tokenizer = load_tokenizer(model.model_save_dir, arguments.trust_remote_code)
    pair, [request] = requests_for(model, encode_prompt(tokenizer, text, arguments.raw), **keywords)
    answer = Answer(pair.new_loop(), request, tokenizer)
    try:
        with pair.counting(answer.generation.stats):
            answer.complete(echo=not arguments.json)
    finally:
        if arguments.json and not answer.generation.error:
            print(answer.to_json())
    say(f"Ran on {model.engine}.\n{summary(answer.generation.stats)}")


def _answer_file(arguments: argparse.Namespace, keywords: dict[str, Any]) -> None:
    from intel_spec.cli.answers import answer_all
    from intel_spec.modeling.base import requests_for
    from intel_spec.text.dataset import read_prompt_file
    from intel_spec.text.tokenizer import load_tokenizer

    entries = read_prompt_file(arguments.prompts)
    model, requests = load_model(arguments), []
    tokenizer = load_tokenizer(model.model_save_dir, arguments.trust_remote_code)
    for entry in entries:  # a bad one should not come to light an hour in
        prompt = replace(entry, is_text=entry.is_text or arguments.raw).encode(tokenizer)
        try:
            pair, [request] = requests_for(model, prompt, **keywords)
        except UsageError as error:
            raise UsageError(f"{entry.place}: {error}") from None
        requests.append(request)
    for answer in answer_all(pair.new_loop(), requests, tokenizer):
        print(answer.to_json(), flush=True)
    say(f"Answered {len(entries)} prompts on {model.engine}.")


def _read_prompt(arguments: argparse.Namespace) -> str:
    prompt: str | None = arguments.prompt
    read = ""
    if arguments.prompt_file:
        read = read_text(arguments.prompt_file, _MAX_PROMPT_BYTES)
    elif prompt in (None, "-") and sys.stdin and not sys.stdin.isatty():
        read = read_stream(sys.stdin.buffer, "standard input", _MAX_PROMPT_BYTES)
    if read:
        prompt = read if arguments.raw else read.rstrip("\n")
    if not (prompt and prompt.strip()):
        raise UsageError(
            "The prompt is empty. Give some text with -p, in a file or through a pipe."
        )
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UsageError("The prompt is not valid text. Pass it as UTF-8.") from None
    return prompt
