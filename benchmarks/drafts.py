"""Compares the drafts of several bundles that share one target, interleaved in one run.

python benchmarks/drafts.py --prompts PROMPTS.jsonl BUNDLE...
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from prompts import add_prompt_arguments, read_prompts

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.backends.loaded import LoadedModel
from intel_spec.backends.placement import Placement
from intel_spec.bundle import WEIGHTS, open_bundle
from intel_spec.decoding.costs import probe
from intel_spec.decoding.stats import Stats
from intel_spec.export.estimate import record_guesses
from intel_spec.export.samples import Sample, acceptance
from intel_spec.text.tokenizer import encode_prompt, load_tokenizer


def speed(runs: list[Stats]) -> float:
    return sum(run.decoded_tokens for run in runs) / sum(run.decode_seconds for run in runs)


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
    sources = {"plain": None, "lookups alone": None, **drafts}
    models = {name: SpeculativeModelForCausalLM(target, draft) for name, draft in sources.items()}
    tokenizer, runs, samples = load_tokenizer(target.folder.path), defaultdict(list), []
    for _, text in read_prompts(arguments):
        prompt, answers = encode_prompt(tokenizer, text), set()
        for name, model in models.items():
            output = model.generate(
                [prompt],
                max_new_tokens=arguments.max_new_tokens,
                do_sample=False,
                speculate=name != "plain",
                return_dict_in_generate=True,
            )
            runs[name].append(output.stats)
            answers.add(tuple(output.sequences[0].tolist()))
        if len(answers) > 1:
            raise SystemExit(f"The drafts gave different answers to {text!r}.")
        answer = output.sequences[0, len(prompt) :, None].numpy()
        samples.append(
            Sample(output.sequences[0].numpy(), answer, np.ones(answer.shape, np.float32))
        )

    runners = [target.runner, *(draft.runner for draft in drafts.values())]
    check, *steps = probe(runners, [1], repeats=31, prompt=samples[0].tokens.tolist())
    plain = speed(runs["plain"])
    print(f"Plain: {plain:.1f} tokens/s. A target step: {1000 * check(1):.1f} ms.\n")
    print("| Draft | MB | Step, ms | Acceptance | Speed-up | Expected |\n" + "|---" * 6 + "|")
    print(f"| lookups alone | | | | {speed(runs['lookups alone']) / plain:.2f}x | |")
    for (name, draft), step in zip(drafts.items(), steps, strict=True):
        size = (draft.folder.path / WEIGHTS).stat().st_size / 1e6
        expected = bundles[name].manifest.get("report", {}).get("expected_speedup")
        print(
            f"| {name} | {size:.0f} | {1000 * step(1):.1f} "
            f"| {acceptance(record_guesses(draft, samples)):.3f} "
            f"| {speed(runs[name]) / plain:.2f}x | {f'{expected:.2f}x' if expected else ''} |"
        )


if __name__ == "__main__":
    main()
