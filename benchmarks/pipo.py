"""Times a PIPO model beside its backbone: the first token after a long prompt, or whole answers.

python benchmarks/pipo.py PIPO BACKBONE [--prompts prompts.jsonl]
"""

import argparse
import functools
import statistics
from pathlib import Path

import numpy as np

from intel_spec import Session
from intel_spec.bench.prompts import Prompt, encode_entries
from intel_spec.bench.runs import decode, interleave
from intel_spec.bench.summary import total_of
from intel_spec.text.prompts.dataset import read_dataset

LONG, ANSWER, THRESHOLDS = 2000, 64, (0.95, 0.5, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipo", type=Path)
    parser.add_argument("backbone", type=Path)
    parser.add_argument("--prompts", help=f"default: two of {LONG} random tokens")
    arguments = parser.parse_args()
    pipo, backbone = Session(arguments.pipo), Session(arguments.backbone, draft_model="none")
    texts = np.random.default_rng(0).integers(100, 40_000, (2, LONG)).tolist()
    prompts = [Prompt("", each) for each in texts]
    modes = {"backbone": functools.partial(decode, backbone, speculate=False)}
    if arguments.prompts:
        prompts = encode_entries(read_dataset(arguments.prompts), pipo.models.tokenizer, LONG)
        modes["backbone with lookups"] = functools.partial(decode, backbone)
    for each in THRESHOLDS if arguments.prompts else THRESHOLDS[-1:]:
        modes[f"PIPO at {each}"] = functools.partial(decode, pipo, pipo_conf_threshold=each)
    for name, runs in interleave(modes, prompts, ANSWER, texts[0][:16]).items():
        first, stats = (
            statistics.mean(run.stats.first_token_seconds for run in runs),
            total_of(runs),
        )
        print(
            f"{name}: the first token after {first:.3f} s, then {stats.tokens_per_second:.1f} a "
            f"second, with {stats.accepted_tokens} of {stats.drafted_tokens} kept"
        )


if __name__ == "__main__":
    main()
