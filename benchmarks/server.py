"""The server against the library with one client, and against itself with eight."""

import argparse
import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from common import add_prompt_arguments, read_prompts

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.bench.runs import WARM_UP_TOKENS, decode

CLIENTS = 8


@contextlib.contextmanager
def server(bundle: Path, *flags: str) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "intel_spec", "serve", "-m", str(bundle), "--port", "0"]
    flags += "--no-prefix-cache", "--served-model-name", "model"
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"Serving on (\S+)", line) for line in process.stderr or ())
            yield openai.OpenAI(base_url=next(filter(None, lines))[1], api_key="none")
        finally:
            process.terminate()


def stream(client: openai.OpenAI, prompt: list[int], limit: int) -> tuple[int, float]:
    """The tokens after the first, and their seconds as the client sees them."""
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    chunks = client.completions.create(model="model", prompt=prompt, max_tokens=limit, **options)
    timed = [(time.perf_counter(), chunk) for chunk in chunks]
    return timed[-1][1].usage.completion_tokens - 1, timed[-1][0] - timed[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    add_prompt_arguments(parser)
    arguments = parser.parse_args()
    prompts, warm_up = read_prompts(arguments.bundle, arguments.prompts, arguments.per_kind)
    texts, limit = (
        sorted((each.tokens for each in prompts), key=len)[:CLIENTS],
        arguments.max_new_tokens,
    )
    model = SpeculativeModelForCausalLM.from_pretrained(arguments.bundle)

    def library(prompt: list[int], limit: int) -> tuple[int, float]:
        stats = decode(model, prompt, limit, do_sample=False).stats
        return stats.decoded_tokens, stats.decode_seconds

    def crowd(client: openai.OpenAI) -> tuple[int, float]:
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = list(pool.map(lambda text: stream(client, text, limit), texts))
        return sum(tokens + 1 for tokens, _ in answers), time.perf_counter() - started

    with server(arguments.bundle) as fast, server(arguments.bundle, "--no-speculate") as plain:
        library(warm_up, WARM_UP_TOKENS)
        for client in fast, plain:
            stream(client, warm_up, WARM_UP_TOKENS)
        results: dict[str, list[tuple[int, float]]] = {}
        for turn, text in enumerate(texts * arguments.repeats):
            for name in ("Library", "One client")[:: 1 if turn % 2 else -1]:
                run = library(text, limit) if name == "Library" else stream(fast, text, limit)
                results.setdefault(name, []).append(run)
        for turn in range(2 * arguments.repeats):
            for name, client in (("Eight clients", fast), ("Eight, plain", plain))[
                :: 1 if turn % 2 else -1
            ]:
                results.setdefault(name, []).append(crowd(client))
    for name, runs in results.items():
        tokens, seconds = map(sum, zip(*runs, strict=True))
        print(f"{name}: {tokens / seconds:.2f} tokens/s")


if __name__ == "__main__":
    main()
