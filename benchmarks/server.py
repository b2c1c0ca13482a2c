"""The server against the library with one client, and against itself with eight."""

import contextlib
import functools
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from common import BATCH, in_turns, parse_batch_arguments, shortest_first

from intel_spec import Session
from intel_spec.bench.runs import WARM_UP_TOKENS, decode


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
    arguments = parse_batch_arguments(__doc__)
    texts, warm_up = shortest_first(arguments)
    texts, limit = texts[:BATCH], arguments.max_new_tokens
    session = Session(arguments.bundle)

    def library(prompt: list[int], limit: int) -> tuple[int, float]:
        stats = decode(session, prompt, limit, do_sample=False).stats
        return stats.decoded_tokens, stats.decode_seconds

    def crowd(client: openai.OpenAI) -> tuple[int, float]:
        started = time.perf_counter()
        with ThreadPoolExecutor(BATCH) as pool:
            answers = list(pool.map(lambda text: stream(client, text, limit), texts))
        return sum(tokens + 1 for tokens, _ in answers), time.perf_counter() - started

    with server(arguments.bundle) as fast, server(arguments.bundle, "--no-speculate") as plain:
        library(warm_up, WARM_UP_TOKENS)
        for client in fast, plain:
            stream(client, warm_up, WARM_UP_TOKENS)
        results: dict[str, list[tuple[int, float]]] = {}
        alone = {"Library": library, "One client": functools.partial(stream, fast)}
        for turn, text in enumerate(texts * arguments.repeats):
            for name, mode in in_turns(alone, turn):
                results.setdefault(name, []).append(mode(text, limit))
        for turn in range(2 * arguments.repeats):
            for name, client in in_turns({"Eight clients": fast, "Eight, plain": plain}, turn):
                results.setdefault(name, []).append(crowd(client))
    for name, runs in results.items():
        tokens, seconds = map(sum, zip(*runs, strict=True))
        print(f"{name}: {tokens / seconds:.2f} tokens/s")


if __name__ == "__main__":
    main()
