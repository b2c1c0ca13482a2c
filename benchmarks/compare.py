"""Times intel-spec against its peers on one bundle, interleaved in one run.

python benchmarks/compare.py --prompts PROMPTS.jsonl BUNDLE --llama-cpp SERVER TARGET DRAFT...
"""

import argparse
import functools
import json
import statistics
from pathlib import Path

from common import add_prompt_arguments, read_prompts
from engines import IntelSpec
from kernels import memory_reader
from peers import Setting, best_setting, settings_by_mode
from workers import Worker

from intel_spec.backends.hardware.cpu import cpu_name, default_threads
from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import Decode, Run, interleave
from intel_spec.bench.summary import ALL, format_table, summarize_runs
from intel_spec.models.bundle import WEIGHTS

OURS, OUR_PLAIN = "intel-spec", "intel-spec, plain"
FIRST_TOKEN_PROMPT, FIRST_TOKEN_REPEATS = 700, 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    add_prompt_arguments(parser)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--llama-cpp", nargs="+", type=Path, help="llama-server, and GGUF files")
    parser.add_argument("--skip", nargs="+", default=[], metavar="MODE")
    parser.add_argument("--speeds", type=Path, help="a JSON file to write, for chart.py")
    return parser.parse_args()


def print_first_tokens(modes: dict[str, Decode], prompts: list[Prompt], warm_up: list[int]) -> None:
    text = [token for prompt in prompts for token in prompt.tokens][-FIRST_TOKEN_PROMPT:]
    alone = {name: decode for name, decode in modes.items() if "," not in name}
    print(f"\nSeconds to the first token after {len(text)}, each time:")
    for name, runs in interleave(
        alone, [Prompt("", text)] * FIRST_TOKEN_REPEATS, 1, warm_up
    ).items():
        print(f"- {name}:", *(f"{run.stats.first_token_seconds:.2f}" for run in runs))


def main() -> None:
    arguments = parse_arguments()
    bundle, threads = arguments.bundle, arguments.threads
    prompts, warm_up = read_prompts(bundle, arguments.prompts, arguments.per_kind)
    trial, _ = read_prompts(bundle, None, 1)
    ours = IntelSpec(bundle, threads)
    settings = {OURS: Setting(ours), OUR_PLAIN: Setting(ours, {"speculate": False})}
    for name, candidates in settings_by_mode(arguments).items():
        settings[name] = best_setting(candidates, trial, warm_up)
        print(f"{name}: {settings[name]}", flush=True)

    workers = {engine: Worker(engine) for engine in {each.engine for each in settings.values()}}
    modes = {
        name: functools.partial(workers[each.engine].decode, **each.options)
        for name, each in settings.items()
    }
    read, bandwidths, plain = memory_reader(threads), [], modes[OUR_PLAIN]

    def plain_beside_bandwidth(prompt: list[int], limit: int) -> Run:
        bandwidths.append(max(read() for _ in range(5)))
        return plain(prompt, limit)

    modes[OUR_PLAIN] = plain_beside_bandwidth
    try:
        runs = interleave(modes, prompts, arguments.max_new_tokens, warm_up)
        summary = summarize_runs(prompts, runs, OUR_PLAIN)
        print(f"\n{cpu_name()}, {threads} threads")
        for kind, rows in summary.items():
            print(f"\n{format_table(rows, kind)}", flush=True)
        print_first_tokens(modes, prompts, warm_up)
    finally:
        for worker in workers.values():
            worker.close()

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
