"""Times intel-spec against its peers on one bundle, interleaved in one run.

python benchmarks/compare.py --prompts PROMPTS.jsonl BUNDLE --ik-llama-cpp SERVER TARGET DRAFT...
"""

import argparse
import json
import statistics
from pathlib import Path

from common import add_prompt_arguments, read_prompts
from engines import IntelSpec, Setting
from peers import (
    add_peer_arguments,
    add_trial_arguments,
    bundle_settings,
    choose_settings,
    llama_settings,
)
from workers import running

from intel_spec.bench.limits import memory_reader
from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import Decode, Run, interleave
from intel_spec.bench.summary import ALL, format_table, summarize_runs, total_of
from intel_spec.hardware.cpu import cpu_name, default_threads
from intel_spec.models.storage.bundle import WEIGHTS

OURS, OUR_PLAIN = "intel-spec", "intel-spec, plain"
LONG_PROMPT, LONG_ANSWER, LONG_PROMPTS = 700, 128, 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    add_prompt_arguments(parser)
    parser.add_argument("--threads", type=int, default=default_threads())
    add_peer_arguments(parser)
    add_trial_arguments(parser)
    parser.add_argument("--speeds", type=Path, help="a JSON file to write, for chart.py")
    return parser.parse_args()


def print_long_prompts(modes: dict[str, Decode], prompts: list[Prompt], warm_up: list[int]) -> None:
    """Each prompt loses its middle, so that it still begins and ends as a user's turn does."""
    longest = sorted((each.tokens for each in prompts), key=len)[-LONG_PROMPTS:]
    half = min(LONG_PROMPT, *map(len, longest)) // 2
    cut = [Prompt("", tokens[:half] + tokens[-half:]) for tokens in longest]
    print(f"\n| {2 * half} tokens in | First token, s | With {LONG_ANSWER} out, s |\n|---|---|---|")
    for name, runs in interleave(modes, cut, LONG_ANSWER, warm_up).items():
        first = statistics.median(run.stats.first_token_seconds for run in runs)
        # Engines end their answers at different places, so each is charged its own rate.
        whole = first + (LONG_ANSWER - 1) / total_of(runs).tokens_per_second
        print(f"| {name} | {first:.2f} | {whole:.2f} |", flush=True)


def main() -> None:
    arguments = parse_arguments()
    bundle, threads = arguments.bundle, arguments.threads
    prompts, warm_up = read_prompts(bundle, arguments.prompts, arguments.per_kind)
    ours = IntelSpec(bundle, threads)
    settings = {OURS: Setting(ours), OUR_PLAIN: Setting(ours, {"speculate": False})}
    peers = bundle_settings(arguments) | llama_settings(arguments)
    settings |= choose_settings(peers, arguments, bundle)
    read, bandwidths = memory_reader(threads), []
    with running(settings) as (modes, workers):
        plain = modes[OUR_PLAIN]

        def plain_beside_bandwidth(prompt: list[int], limit: int) -> Run:
            bandwidths.append(max(read() for _ in range(5)))
            return plain(prompt, limit)

        modes[OUR_PLAIN] = plain_beside_bandwidth
        runs = interleave(modes, prompts, arguments.max_new_tokens, warm_up)
        summary = summarize_runs(prompts, runs, OUR_PLAIN)
        print(f"\n{cpu_name()}, {threads} threads")
        for kind, rows in summary.items():
            print(f"\n{format_table(rows, kind)}", flush=True)
        print_long_prompts({n: modes[n] for n in modes if n != OUR_PLAIN}, prompts, warm_up)

    speeds = {name: row.tokens_per_second for name, row in summary[ALL].items()}
    weights, bandwidth = (bundle / WEIGHTS).stat().st_size, statistics.median(bandwidths)
    print(
        f"\nPlain decoding reads {weights / 1e9:.2f} GB of weights at "
        f"{speeds[OUR_PLAIN] * weights / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s. "
        f"intel-spec's private memory peaked at {workers[ours].peak_bytes / 1e9:.2f} GB."
    )
    if arguments.speeds:
        arguments.speeds.write_text(json.dumps(speeds), encoding="utf-8")


if __name__ == "__main__":
    main()
