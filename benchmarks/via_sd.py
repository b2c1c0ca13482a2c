"""VIA-SD beside lossless decoding: its speed, its full passes, and what it does to the text.

python benchmarks/via_sd.py out --prompts prompts.jsonl 0.5,0.3,0.45 1,1,0.45
"""

import argparse
import functools
from pathlib import Path

import numpy as np
from common import add_prompt_arguments, read_prompts
from scipy.special import log_softmax

from intel_spec import Session
from intel_spec.bench.runs import PLAIN, decode, interleave
from intel_spec.bench.summary import ALL, summarize_runs
from intel_spec.cli.arguments.flags import numbers
from intel_spec.engines.base.conformance import logits_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("settings", nargs="+", help="as --lossy-via-sd takes them")
    parser.add_argument("--guesses", type=int, default=4, help="in each of its rounds")
    add_prompt_arguments(parser)
    arguments = parser.parse_args()
    exact = Session(arguments.bundle)
    lossy = {
        each: Session(arguments.bundle, lossy_via_sd=numbers(each)) for each in arguments.settings
    }
    modes = {
        PLAIN: functools.partial(decode, exact, speculate=False),
        "lossless": functools.partial(decode, exact),
    }
    for name, session in lossy.items():
        modes[name] = functools.partial(decode, session, num_assistant_tokens=arguments.guesses)
    prompts, warm_up = read_prompts(arguments.bundle, arguments.prompts, arguments.per_kind)
    runs = interleave(modes, prompts, arguments.max_new_tokens, warm_up)

    judge = exact.models.pair().target.runner
    for name, row in summarize_runs(prompts, runs, PLAIN)[ALL].items():
        chances, are_best = [], []
        for prompt, run in zip(prompts, runs[name], strict=True):
            logits = logits_of(judge, prompt.tokens + run.tokens[:-1])[-len(run.tokens) :]
            chances += list(log_softmax(logits, axis=1)[np.arange(len(logits)), run.tokens])
            are_best += list(logits.argmax(axis=1) == run.tokens)
        tiers = lossy[name].models.pair().target.runner if name in lossy else None
        print(
            f"{name}: {row.speedup or 1:.2f}x, {row.tokens_per_pass:.2f} tokens a round, "
            f"full passes in {tiers.full_rounds / tiers.rounds if tiers else 1:.0%} of rounds, "
            f"{np.mean(are_best):.1%} the target's best, "
            f"perplexity {np.exp(-np.mean(chances)):.2f}, {row.equal_texts} of {row.prompts} equal"
        )


if __name__ == "__main__":
    main()
