"""Compares the drafts of several bundles that share one target, interleaved in one run.

python benchmarks/drafts.py --prompts PROMPTS.jsonl BUNDLE...
"""

import argparse
import functools
from pathlib import Path

import numpy as np
from common import add_prompt_arguments, read_prompts

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.backends.loaded import LoadedModel
from intel_spec.backends.placement import Placement
from intel_spec.bench.runs import PLAIN, decode, interleave
from intel_spec.bench.summary import ALL, summarize_runs
from intel_spec.bundle import WEIGHTS, open_bundle
from intel_spec.decoding.costs import probe
from intel_spec.export.estimate import record_guesses
from intel_spec.export.samples import Sample, acceptance

LOOKUPS = "lookups alone"


def as_sample(prompt: list[int], answer: list[int]) -> Sample:
    best = np.array(answer)[:, None]
    return Sample(np.array(prompt + answer), best, np.ones(best.shape, np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    add_prompt_arguments(parser)
    arguments = parser.parse_args()

    bundles = {path.name: open_bundle(path) for path in arguments.bundles}
    target = LoadedModel.load(open_bundle(arguments.bundles[0]).target, Placement())
    drafts = {
        name: LoadedModel.load(b.draft, Placement(drafts=True)) for name, b in bundles.items()
    }
    modes = {
        name: functools.partial(
            decode,
            SpeculativeModelForCausalLM(target, draft),
            do_sample=False,
            speculate=name != PLAIN,
        )
        for name, draft in {PLAIN: None, LOOKUPS: None, **drafts}.items()
    }
    prompts, warm_up = read_prompts(target.folder.path, arguments.prompts, arguments.per_kind)
    runs = interleave(modes, prompts, arguments.max_new_tokens, warm_up)
    rows = summarize_runs(prompts, runs, PLAIN)[ALL]
    if unequal := [name for name, row in rows.items() if row.equal_texts < row.prompts]:
        raise SystemExit(f"These changed the text: {unequal}")

    samples = [as_sample(a.tokens, b.tokens) for a, b in zip(prompts, runs[PLAIN], strict=True)]
    print("| Draft | MB | Step, ms | Target steps | Acceptance | Speed-up | Expected |")
    print("|---" * 7 + f"|\n| {LOOKUPS} | | | | | {rows[LOOKUPS].speedup:.2f}x | |")
    for name, draft in drafts.items():
        size = (draft.folder.path / WEIGHTS).stat().st_size / 1e6
        check, step = probe([target.runner, draft.runner], [1], 31, samples[0].tokens.tolist())
        expected = bundles[name].manifest.get("report", {}).get("expected_speedup")
        print(
            f"| {name} | {size:.0f} | {1000 * step(1):.1f} | 1/{check(1) / step(1):.1f} "
            f"| {acceptance(record_guesses(draft, samples)):.3f} "
            f"| {rows[name].speedup:.2f}x | {f'{expected:.2f}x' if expected else ''} |"
        )


if __name__ == "__main__":
    main()
