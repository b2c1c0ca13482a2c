"""Compares native with stock kernels on the same IRs, and one pass with single steps.

python benchmarks/accuracy.py FOLDER...
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from intel_spec import Session
from intel_spec.backends.dispatch import load_runner
from intel_spec.backends.placement import Placement
from intel_spec.decoding.runner import Feed, Runner
from intel_spec.models.bundle import ModelFolder
from intel_spec.text.loading import load_tokenizer

PROMPT = "Explain how a bicycle's gears work, then write a Python function for the gear ratio."


def logits_of(runner: Runner, tokens: list[int], step: int) -> torch.Tensor:
    slot, rows = runner.open(), []
    for start in range(0, len(tokens), step):
        piece = tokens[start : start + step]
        [logits] = runner.forward([Feed(slot, start, piece, len(piece))])
        rows += [logits.row(row) for row in range(len(piece))]
    runner.release(slot)
    return torch.from_numpy(np.array(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    folders = parser.parse_args().folders
    prompt = load_tokenizer(folders[0]).encode_turn(PROMPT)
    session = Session(folders[0])
    tokens = prompt + session.generate(prompt, max_new_tokens=128, do_sample=False).token_ids

    print("| IR | Mean KL from stock | 64 at once equal 64 steps |\n|---|---|---|")
    for folder in folders:
        native, stock = (
            load_runner(ModelFolder(folder), Placement("cpu", kernels=kernels))[0]
            for kernels in ("native", "stock")
        )
        ours, theirs = (logits_of(each, tokens, len(tokens)).double() for each in (native, stock))
        kl = (theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).sum(-1).mean()
        equal = torch.equal(logits_of(native, tokens[:64], 64), logits_of(native, tokens[:64], 1))
        print(f"| {folder} | {kl:.1e} | {equal} |")


if __name__ == "__main__":
    main()
