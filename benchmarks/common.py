"""What the benchmarks share."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import psutil

from intel_spec.bench.prompts import Prompt, choose_entries, encode_entries, warm_up_prompt
from intel_spec.bench.summary import ALL, Summary
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.text.loading import load_tokenizer

BATCH = 8
T = TypeVar("T")


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", required=True, help="JSON Lines, as in Spec-Bench")
    parser.add_argument("--per-kind", type=int, default=3, help="of each category")
    parser.add_argument("--max-new-tokens", type=int, default=128)


def read_prompts(bundle: Path, file: str | None, per_kind: int) -> tuple[list[Prompt], list[int]]:
    """The prompts, which are the built-in ones without a file, and another for warming up."""
    tokenizer, context = load_tokenizer(bundle), ModelFolder(bundle).context
    prompts = encode_entries(choose_entries(file, per_kind), tokenizer, context)
    return prompts, warm_up_prompt(tokenizer, context)


def batch_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    add_prompt_arguments(parser)
    return parser


def shortest_first(arguments: argparse.Namespace) -> tuple[list[list[int]], list[int]]:
    """So that a batch of the first few is mostly decoding."""
    prompts, warm_up = read_prompts(arguments.bundle, arguments.prompts, arguments.per_kind)
    return sorted((prompt.tokens for prompt in prompts), key=len), warm_up


def in_turns(modes: Mapping[str, T], turn: int) -> Iterator[tuple[str, T]]:
    """Every other turn runs backwards, so that drift falls on all alike."""
    return reversed(list(modes.items())) if turn % 2 else iter(modes.items())


def private_bytes(process: psutil.Process | None = None) -> int:
    """Memory that no file backs."""
    memory = (process or psutil.Process()).memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def require_equal_texts(summary: Summary) -> None:
    if unequal := [name for name, row in summary[ALL].items() if row.equal_texts < row.prompts]:
        raise SystemExit(f"These changed the text: {unequal}")
