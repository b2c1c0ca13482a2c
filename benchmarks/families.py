"""Times a hybrid or a mixture of experts: its checks of guesses, and plain decoding beside peers.

python benchmarks/families.py BUNDLE_OR_GGUF [--llama-cpp SERVER GGUF]
"""

import argparse
import functools
import statistics
from pathlib import Path

import numpy as np
from common import private_bytes
from engines import GenAI, IntelSpec, LlamaCpp
from peers import add_peer_arguments
from workers import Worker

from intel_spec import Session
from intel_spec.bench.limits import format_standing, measure_standing
from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import interleave
from intel_spec.bench.summary import total_of
from intel_spec.decoding.policy.costs import seconds_of
from intel_spec.decoding.runner import Feed, Runner
from intel_spec.hardware.cpu import default_threads

TOKENS, ROUNDS, PROMPT, ANSWER, PROMPTS = (1, 2, 4, 8, 16), 9, 64, 48, 3


def print_checks(runner: Runner, text: list[int]) -> None:
    """Half of each pass is accepted, so the next one rolls back and replays as in real decoding."""
    slots, lengths = {count: runner.open() for count in TOKENS}, dict.fromkeys(TOKENS, PROMPT)
    runner.forward([Feed(slot, 0, text[:PROMPT], 1, None, PROMPT) for slot in slots.values()])

    def check(count: int) -> float:
        start, lengths[count] = lengths[count], lengths[count] + (count + 1) // 2
        feed = Feed(slots[count], start, text[start : start + count], count, None, start + 1)
        return seconds_of(lambda: runner.forward([feed]))

    one, *more = map(
        statistics.median, zip(*([*map(check, TOKENS)] for _ in range(ROUNDS)), strict=True)
    )
    ratios = ", ".join(f"{n}: {each / one:.2f}x" for n, each in zip(TOKENS[1:], more, strict=True))
    print(f"A pass of one token takes {1000 * one:.1f} ms, and by tokens {ratios}.")


def print_peers(arguments: argparse.Namespace, text: list[int]) -> None:
    threads = default_threads()
    modes = {
        "intel-spec": functools.partial(
            Worker(IntelSpec(arguments.bundle, threads)).decode, speculate=False
        )
    }
    engines = (
        {"GenAI": GenAI(arguments.bundle, threads, "f32")} if arguments.bundle.is_dir() else {}
    )
    peers = ("llama.cpp", arguments.llama_cpp), ("ik_llama.cpp", arguments.ik_llama_cpp, "-rtr")
    for name, paths, *flags in peers:
        for attention in ("on", "off") if paths else ():
            engines[f"{name}, -fa {attention}"] = LlamaCpp(
                *paths[:2], threads, (*flags, "-fa", attention, "--ignore-eos")
            )
    modes |= {name: Worker(engine).decode for name, engine in engines.items()}
    prompts = [Prompt("", text[n * PROMPT :][:PROMPT]) for n in range(PROMPTS)]
    for name, runs in interleave(modes, prompts, ANSWER, text[-16:]).items():
        first = statistics.median(run.stats.first_token_seconds for run in runs)
        rate = total_of(runs).tokens_per_second
        print(f"{name}: {rate:.2f} tokens/s, the first after {first:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    add_peer_arguments(parser)
    arguments = parser.parse_args()
    text = np.random.default_rng(0).integers(100, 40_000, 1000).tolist()
    with Session(arguments.bundle) as session:
        runner = session.models.pair().target.runner
        print(f"Loaded, it holds {private_bytes() / 1e9:.2f} GB of private memory.")
        print(format_standing(measure_standing(session.models.pair(), text)))
        print_checks(runner, text)
    if not arguments.alone:
        print_peers(arguments, text)


if __name__ == "__main__":
    main()
