"""Reads prompts in Spec-Bench's format."""

import argparse
import json
from collections import defaultdict
from pathlib import Path


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", type=Path, required=True, help="JSON Lines, as in Spec-Bench")
    parser.add_argument(
        "--per-kind", type=int, default=3, help="the first so many of each category"
    )
    parser.add_argument("--max-new-tokens", type=int, default=128)


def read_prompts(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Each one's kind and text."""
    kinds = defaultdict(list)
    for line in filter(str.strip, arguments.prompts.read_text(encoding="utf-8-sig").split("\n")):
        record = json.loads(line)
        kinds[record["category"]].append(record["turns"][0])
    return [(kind, text) for kind, texts in kinds.items() for text in texts[: arguments.per_kind]]
