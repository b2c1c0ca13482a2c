"""Gives each GGUF file's KL from its checkpoint, here and on llama.cpp, and its size in memory.

python benchmarks/gguf_accuracy.py CHECKPOINT FILE... --draft DRAFT --prompts PROMPTS.jsonl \
    --llama-cpp llama.cpp/llama-perplexity
"""

import argparse
from pathlib import Path

import numpy as np
from accuracy import SCORED, Sample, llama_logits, logits_of, mean_kl, read_sample

from intel_spec import Session

HEADER = "| File | Our KL | llama.cpp's | Ratio | Our bytes, of the file's | Speculates exactly |"


def measure(file: Path, sample: Sample, draft: Path, program: Path, threads: int | None) -> str:
    """Gives a row of the table."""
    session = Session(file, draft_model=draft, threads=threads)
    runner = session.models.pair().target.runner
    rows = np.concatenate([logits_of(runner, chunk)[SCORED] for chunk in sample.chunks])
    ours = mean_kl(sample.expected, rows)
    flags = ["-t", str(threads)] if threads else []
    theirs = mean_kl(sample.expected, llama_logits([program, file], sample, *flags))
    prompt, lengths = sample.chunks[0][:24], {"min_new_tokens": 16, "max_new_tokens": 16}
    guessed = session.generate(prompt, num_assistant_tokens=3, **lengths)
    is_exact = guessed.token_ids == session.generate(prompt, speculate=False, **lengths).token_ids
    stats, share = guessed.stats, runner.model.packed.blob.size / file.stat().st_size
    return (
        f"| {file.stem} | {ours:.4g} | {theirs:.4g} | {ours / theirs:.3f} | {share:.3f} | "
        f"{is_exact}, with {stats.accepted_tokens} of {stats.drafted_tokens} guesses accepted |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--draft", type=Path, required=True)
    parser.add_argument("--prompts", required=True, help="JSON Lines, as in Spec-Bench")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its llama-perplexity")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    sample = read_sample(arguments.checkpoint, arguments.prompts)
    print(HEADER, "|---" * 6 + "|", sep="\n")
    for file in arguments.files:
        row = measure(file, sample, arguments.draft, arguments.llama_cpp, arguments.threads)
        print(row, flush=True)


if __name__ == "__main__":
    main()
