"""The server against the library with one client, and against its peers with eight."""

import argparse
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import openvino as ov
import openvino_genai
from common import BATCH, batch_parser, in_turns, shortest_first
from engines import GenAI, LlamaCpp, serving
from peers import add_peer_arguments

from intel_spec import Session
from intel_spec.bench.runs import WARM_UP_TOKENS, decode
from intel_spec.hardware.cpu import default_threads

Crowd = Callable[[], int]  # answers every prompt at once, and returns the new tokens


def stream(client: openai.OpenAI, prompt: list[int], limit: int) -> tuple[int, float]:
    """The tokens after the first, and their seconds as the client sees them."""
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    chunks = client.completions.create(model="model", prompt=prompt, max_tokens=limit, **options)
    timed = [(time.perf_counter(), chunk) for chunk in chunks]
    return timed[-1][1].usage.completion_tokens - 1, timed[-1][0] - timed[0][0]


def crowd_of(ask: Callable[[list[int]], int], texts: list[list[int]]) -> Crowd:
    def crowd() -> int:
        with ThreadPoolExecutor(len(texts)) as pool:
            return sum(pool.map(ask, texts))

    return crowd


def peer_crowds(arguments: argparse.Namespace, texts: list[list[int]]) -> dict[str, Crowd]:
    """GenAI has no server, so its continuous batching gets all the prompts in one call."""
    limit, threads = arguments.max_new_tokens, default_threads()
    pipeline = GenAI(arguments.bundle, threads, "f32").pipeline()
    padded = [[0] * (max(map(len, texts)) - len(text)) + text for text in texts]
    masks = [
        [0] * (len(row) - len(text)) + [1] * len(text)
        for row, text in zip(padded, texts, strict=True)
    ]
    batch = openvino_genai.TokenizedInputs(*(ov.Tensor(np.array(each)) for each in (padded, masks)))
    options = {"max_new_tokens": limit, "do_sample": False}
    crowds = {"GenAI": lambda: sum(map(len, pipeline.generate(batch, **options).tokens))}
    peers = ("llama.cpp", arguments.llama_cpp), ("ik_llama.cpp", arguments.ik_llama_cpp, "-rtr")
    for name, paths, *flags in peers:
        if paths:
            ask = LlamaCpp(*paths[:2], threads, tuple(flags), len(texts)).start()
            crowds[name] = crowd_of(lambda text, ask=ask: len(ask(text, limit).tokens), texts)
    return crowds


def main() -> None:
    parser = batch_parser(__doc__)
    add_peer_arguments(parser)
    arguments = parser.parse_args()
    texts, warm_up = shortest_first(arguments)
    texts, limit = texts[:BATCH], arguments.max_new_tokens
    session, crowds = Session(arguments.bundle), peer_crowds(arguments, texts)

    def library(prompt: list[int], limit: int) -> tuple[int, float]:
        stats = decode(session, prompt, limit, do_sample=False).stats
        return stats.decoded_tokens, stats.decode_seconds

    fresh = functools.partial(serving, arguments.bundle, "--no-prefix-cache")
    with fresh() as fast, fresh("--no-speculate") as plain:
        library(warm_up, WARM_UP_TOKENS)
        for name, client in ("intel-spec", fast), ("intel-spec, plain", plain):
            stream(client, warm_up, WARM_UP_TOKENS)
            crowds[name] = crowd_of(lambda text, c=client: stream(c, text, limit)[0] + 1, texts)
        results: dict[str, list[tuple[int, float]]] = {}
        alone = {"Library": library, "One client": functools.partial(stream, fast)}
        for turn, text in enumerate(texts):
            for name, mode in in_turns(alone, turn):
                results.setdefault(name, []).append(mode(text, limit))
        for turn in range(arguments.repeats):
            for name, crowd in in_turns(crowds, turn):
                started = time.perf_counter()
                run = crowd(), time.perf_counter() - started
                results.setdefault(f"Eight clients, {name}", []).append(run)
    for name, runs in results.items():
        tokens, seconds = map(sum, zip(*runs, strict=True))
        print(f"{name}: {tokens / seconds:.2f} tokens/s")


if __name__ == "__main__":
    main()
