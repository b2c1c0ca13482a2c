"""Compares the drafts of several bundles that share one target, interleaved in one run.

python benchmarks/drafts.py --prompts PROMPTS.jsonl BUNDLE...
"""

import argparse
import time
from pathlib import Path

import numpy as np
from common import add_prompt_arguments, read_prompts, require_equal_texts
from tqdm import tqdm

from intel_spec.bench.runs import PLAIN, WARM_UP_TOKENS, Run
from intel_spec.bench.summary import ALL, summarize_runs
from intel_spec.decoding.generation import Task
from intel_spec.decoding.policy.costs import probe
from intel_spec.decoding.verification import Rule
from intel_spec.engines.loaded import LoadedModel
from intel_spec.models.head_folders import head_in
from intel_spec.models.storage.bundle import WEIGHTS, open_bundle
from intel_spec.routing.choice import route_here
from intel_spec.runtime.opening.pair import Pair
from intel_spec.runtime.request.sampling import Sampling
from intel_spec.runtime.request.speculation import Speculation
from intel_spec.training.estimate import record_guesses
from intel_spec.training.heads.recording import record_head_guesses
from intel_spec.training.samples import Sample, acceptance

LOOKUPS, CHAINS = "lookups and successors alone", ", in chains"


def as_sample(prompt: list[int], answer: list[int]) -> Sample:
    best = np.array(answer)[:, None]
    return Sample(np.array(prompt + answer), best, np.ones(best.shape, np.float32))


def race(pairs: dict[str, Pair], rule: Rule, prompt: list[int], limit: int) -> dict[str, Run]:
    """Whichever is behind takes the next round. Drafts differ by less than a machine drifts."""
    loops, generations, seconds = {}, {}, dict.fromkeys(pairs, 0.0)
    for name, pair in pairs.items():
        eos = frozenset(pair.target.folder.eos_token_ids)
        lookahead = Speculation(
            speculate=name != PLAIN, draft_tree=not name.endswith(CHAINS)
        ).lookahead(pair, False)
        loops[name] = pair.new_loop()
        generations[name] = loops[name].add(Task(prompt, limit, eos, rule, lookahead))
        while not generations[name].new_tokens:  # a long prompt takes several rounds
            loops[name].step()
    while running := [name for name, loop in loops.items() if loop.active]:
        name = min(running, key=lambda name: len(generations[name].tokens))
        started = time.perf_counter()
        loops[name].step()
        seconds[name] += time.perf_counter() - started
    return {name: Run.timed(generations[name].new_tokens, 0, seconds[name]) for name in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    add_prompt_arguments(parser)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--chains", action="store_true", help="run each without trees too")
    arguments = parser.parse_args()

    endings = ("", CHAINS) if arguments.chains else ("",)
    bundles = {path.name + end: open_bundle(path) for path in arguments.bundles for end in endings}
    heads = {name: head_in(b.draft, b.target) for name, b in bundles.items()}
    if len(taps := {head.taps for head in heads.values() if head}) > 1:
        parser.error("the heads must read the same layers")
    folder = open_bundle(arguments.bundles[0]).target
    target = LoadedModel.load(route_here(folder, taps=next(iter(taps), ())))
    drafts = {
        name: target.load_head(route_here(b.draft, drafts=True, head=heads[name]))
        if heads[name]
        else LoadedModel.load(route_here(b.draft, drafts=True))
        for name, b in bundles.items()
    }
    sources = {PLAIN: None, LOOKUPS: None, **drafts}
    pairs = {name: Pair(target, draft) for name, draft in sources.items()}
    prompts, warm_up = read_prompts(target.folder.path, arguments.prompts, arguments.per_kind)
    rule = Sampling(do_sample=True, temperature=arguments.temperature, seed=0).rule()
    race(pairs, rule, warm_up, WARM_UP_TOKENS)
    races = [race(pairs, rule, prompt.tokens, arguments.max_new_tokens) for prompt in tqdm(prompts)]
    runs = {name: [each[name] for each in races] for name in pairs}
    summary = summarize_runs(prompts, runs, PLAIN)
    rows = summary[ALL]
    require_equal_texts(summary)

    samples = [as_sample(a.tokens, b.tokens) for a, b in zip(prompts, runs[PLAIN], strict=True)]

    def speedups(name: str) -> str:
        worst = min(each[name].speedup for each in summary.values() if each[name].speedup)
        return f"{rows[name].speedup:.2f}x | {worst:.2f}x"

    print(f"Plain decoding: {rows[PLAIN].tokens_per_second:.1f} tokens/s\n")
    print(
        "| Draft | MB | Step, ms | Target steps | Acceptance | Speed-up | Worst kind | Expected |"
    )
    print("|---" * 8 + f"|\n| {LOOKUPS} | | | | | {speedups(LOOKUPS)} | |")
    for name, draft in drafts.items():
        size = (draft.folder.path / WEIGHTS).stat().st_size / 1e6
        check, step = probe([target.runner, draft.runner], [1], 31, samples[0].tokens.tolist())
        guesses = (
            record_head_guesses(target, draft, step, samples)
            if draft.head
            else record_guesses(draft, samples)
        )
        expected = bundles[name].manifest.get("report", {}).get("expected_speedup")
        print(
            f"| {name} | {size:.0f} | {1000 * step(1):.1f} | 1/{check(1) / step(1):.1f} "
            f"| {acceptance(guesses):.3f} "
            f"| {speedups(name)} | {f'{expected:.2f}x' if expected else ''} |"
        )


if __name__ == "__main__":
    main()
