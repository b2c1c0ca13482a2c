"""The prompts and flags that the benchmarks share."""

import argparse
from pathlib import Path

from intel_spec.bench.prompts import Prompt, choose_entries, encode_entries, warm_up_prompt
from intel_spec.bundle import ModelFolder
from intel_spec.text.tokenizer import load_tokenizer


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", required=True, help="JSON Lines, as in Spec-Bench")
    parser.add_argument("--per-kind", type=int, default=3, help="of each category")
    parser.add_argument("--max-new-tokens", type=int, default=128)


def read_prompts(bundle: Path, file: str | None, per_kind: int) -> tuple[list[Prompt], list[int]]:
    """The prompts, which are the built-in ones without a file, and another for warming up."""
    tokenizer, context = load_tokenizer(bundle), ModelFolder(bundle).context
    prompts = encode_entries(choose_entries(file, per_kind), tokenizer, context)
    return prompts, warm_up_prompt(tokenizer, context)
