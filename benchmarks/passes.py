"""Times single passes by tokens and by context, and code completion's long prompt.

python benchmarks/passes.py BUNDLE
"""

import argparse
import functools
import inspect
import json
from pathlib import Path

from common import private_bytes

from intel_spec import Session
from intel_spec.bench.limits import format_standing, measure_standing
from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import DEFAULT, PLAIN, decode, interleave
from intel_spec.bench.summary import ALL, format_table, summarize_runs
from intel_spec.decoding.policy.costs import seconds_of
from intel_spec.decoding.runner import Feed, Runner
from intel_spec.text.loading import load_tokenizer

TOKENS, REPEATS = (1, 4, 8, 12, 16), 9
COMPLETION_IN, COMPLETION_OUT, COMPLETIONS = 2000, 16, 3


def print_passes(runner: Runner, text: list[int], contexts: list[int]) -> None:
    print("| Context | Prefill, s | Private GB | 1 token, ms |", *(f"{n} |" for n in TOKENS[1:]))
    print("|---" * (3 + len(TOKENS)) + "|")
    slot, read, prefill = runner.open(), 0, 0.0

    def timed(start: int, end: int, logits: int) -> float:
        return seconds_of(lambda: runner.forward([Feed(slot, start, text[start:end], logits)]))

    for context in contexts:
        prefill, read = prefill + timed(read, context, 1), context
        rounds = [[timed(read, read + n, n) for n in TOKENS] for _ in range(REPEATS)]
        one, *more = (sorted(each)[REPEATS // 2] for each in zip(*rounds, strict=True))
        memory = private_bytes() / 1e9
        cells = [f"{prefill:.1f}", f"{memory:.2f}", f"{1000 * one:.1f}"]
        print(f"| {context} |", *(f"{c} |" for c in cells + [f"{m / one:.2f}x" for m in more]))
    runner.release(slot)


def print_completions(session: Session, text: list[int]) -> None:
    starts = range(0, COMPLETIONS * COMPLETION_IN, COMPLETION_IN)
    prompts = [Prompt("", text[start : start + COMPLETION_IN]) for start in starts]
    modes = {
        name: functools.partial(decode, session, do_sample=False, speculate=name != PLAIN)
        for name in (PLAIN, DEFAULT)
    }
    runs = interleave(modes, prompts, COMPLETION_OUT, text[-50:])
    title = f"{COMPLETION_IN} in, {COMPLETION_OUT} out"
    print(f"\n{format_table(summarize_runs(prompts, runs, PLAIN)[ALL], title)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--contexts", nargs="+", type=int, default=[100, 800, 2000, 4000, 8000])
    parser.add_argument("--no-completions", action="store_true")
    parser.add_argument("--load", type=json.loads, default={}, help="arguments of Session, as JSON")
    arguments = parser.parse_args()
    session = Session(arguments.bundle, **arguments.load)
    text = load_tokenizer(arguments.bundle).encode(inspect.getsource(argparse))
    pair = session.models.pair()
    print(f"{format_standing(measure_standing(pair, text))}\n")
    print_passes(pair.target.runner, text, sorted(arguments.contexts))
    if not arguments.no_completions:
        print_completions(session, text)


if __name__ == "__main__":
    main()
