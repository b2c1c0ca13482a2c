"""Times plain diffusion decoding beside both forms of SimSD, and the cost of a checking pass.

python benchmarks/diffusion.py BUNDLE [--phrases]
"""

import argparse
import functools
import statistics
from pathlib import Path

import numpy as np
import small_diffusion

from intel_spec import Session
from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import decode, interleave
from intel_spec.bench.summary import total_of
from intel_spec.decoding.diffusion.feeds import grid, text_feed, with_copies
from intel_spec.decoding.policy.costs import seconds_of

PROMPT, ROUNDS = 32, 7


def print_checks(session: Session, text: list[int]) -> None:
    target = session.models.pair().target
    runner, diffusion = target.runner, target.info.description.diffusion
    slot, size = runner.open(), diffusion.block
    runner.forward([text_feed(slot, 0, text[:PROMPT], grid(0, PROMPT, size))])
    cached, masks = text_feed(slot, PROMPT, [], grid(0, 0, size)), (PROMPT, [diffusion.mask] * size)
    feeds = [with_copies(cached, [masks] * (1 + guesses)) for guesses in range(size)]
    times = [
        [seconds_of(functools.partial(runner.forward, [each])) for each in feeds]
        for _ in range(ROUNDS)
    ]
    one, *more = map(statistics.median, zip(*times, strict=True))
    ratios = ", ".join(f"{n}: {each / one:.2f}x" for n, each in enumerate(more, 1))
    print(f"A plain step takes {1000 * one:.1f} ms, and by guessed states {ratios}.")
    runner.release(slot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--phrases", action="store_true", help="it is small_diffusion.py's")
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32)
    arguments, chance = parser.parse_args(), np.random.default_rng(1)
    texts = [
        small_diffusion.text(chance, PROMPT)
        if arguments.phrases
        else chance.integers(100, 40_000, PROMPT).tolist()
        for _ in range(arguments.prompts + 1)
    ]
    exact, lossy = Session(arguments.bundle), Session(arguments.bundle, lossy_simsd=True)
    print_checks(exact, texts[0])
    for strategy in "low_confidence_static", "low_confidence_dynamic":
        run = functools.partial(decode, remasking_strategy=strategy, eos_token_id=[])
        modes = {
            "plain": functools.partial(run, exact, speculate=False),
            "exact": functools.partial(run, exact),
            "exact, always 4 steps": functools.partial(run, exact, num_assistant_tokens=4),
            "published": functools.partial(run, lossy),
        }
        runs = interleave(
            modes, [Prompt("", each) for each in texts[1:]], arguments.tokens, texts[0]
        )
        print(strategy)
        for name, own in runs.items():
            stats, plain = total_of(own), total_of(runs["plain"])
            same = sum(a.tokens == b.tokens for a, b in zip(own, runs["plain"], strict=True))
            line = (
                f"  {name}: {stats.tokens_per_second:.1f} tokens/s, "
                f"{stats.tokens_per_second / plain.tokens_per_second:.2f}x, "
                f"{stats.new_tokens / stats.target_passes:.2f} tokens a pass, "
                f"{stats.accepted_tokens} of {stats.drafted_tokens} accepted, "
                f"{same} of {len(own)} answers as plain"
            )
            if arguments.phrases:
                whole = (text + each.tokens for text, each in zip(texts[1:], own, strict=True))
                line += f", {np.mean([*map(small_diffusion.is_valid, whole)]):.0%} without a fault"
            print(line)


if __name__ == "__main__":
    main()
