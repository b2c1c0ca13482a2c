"""Rebuilds the prompt set from its public sources, and prints it as JSON Lines.

python benchmarks/prompts.py question.jsonl HumanEval.jsonl.gz > prompts.jsonl
"""

import argparse
import gzip
import json
from pathlib import Path

SPEC_BENCH = {
    "chat": (82, 142, 132),
    "translation": (162, 164, 166),
    "summarization": (242, 244, 246),
    "qa": (322, 324, 326),
    "math_reasoning": (402, 404, 406),
    "rag": (482, 484, 486),
}
HUMAN_EVAL = (0, 2, 4)
_INSTRUCTION = "Complete this Python function.\n\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("spec_bench", type=Path, help="data/spec_bench/question.jsonl of hemingkx/Spec-Bench")
    add("human_eval", type=Path, help="data/HumanEval.jsonl.gz of openai/human-eval")
    add("--tuning", action="store_true", help="the next ids instead, for choosing constants")
    arguments = parser.parse_args()
    questions = map(json.loads, arguments.spec_bench.read_bytes().splitlines())
    turns = {each["question_id"]: each["turns"] for each in questions}
    for task in map(json.loads, gzip.decompress(arguments.human_eval.read_bytes()).splitlines()):
        turns[task["task_id"]] = [_INSTRUCTION + task["prompt"]]
    shift = int(arguments.tuning)
    chosen = [(kind, n + shift) for kind, numbers in SPEC_BENCH.items() for n in numbers]
    for kind, name in [*chosen, *(("code", f"HumanEval/{n + shift}") for n in HUMAN_EVAL)]:
        print(json.dumps({"question_id": name, "category": kind, "turns": turns[name]}))


if __name__ == "__main__":
    main()
