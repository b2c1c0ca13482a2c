"""Times intel-spec against OpenVINO GenAI on one bundle, interleaved in one run.

python benchmarks/compare.py BUNDLE PROMPTS.jsonl
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Event, Thread

import psutil
from contestants import Decode, GenAI, IntelSpec, Run

_decode: Decode


def start(contestant: IntelSpec | GenAI) -> None:
    global _decode
    _decode = contestant.start()


def decode(prompt: list[int], max_new_tokens: int) -> Run:
    return _decode(prompt, max_new_tokens)


class Worker:
    """A contestant in its own process, whose memory is watched from outside."""

    def __init__(self, contestant: IntelSpec | GenAI, warm_up: list[int]) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(os.getpid).result())
        self.peak_bytes = 0
        self._call(start, contestant)
        self.run(warm_up, 16)

    def run(self, prompt: list[int], max_new_tokens: int) -> Run:
        return self._call(decode, prompt, max_new_tokens)

    def _call(self, *call: object) -> Run:
        done = Event()

        def watch() -> None:
            while True:
                memory = self._process.memory_info()
                self.peak_bytes = max(self.peak_bytes, memory.rss - getattr(memory, "shared", 0))
                if done.wait(0.2):
                    return

        Thread(target=watch).start()
        try:
            return self._pool.submit(*call).result()
        finally:
            done.set()


def read_prompts(file: Path, per_kind: int) -> list[str]:
    kinds = defaultdict(list)
    for line in file.read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        kinds[record["category"]].append(record["turns"][0])
    return [text for texts in kinds.values() for text in texts[:per_kind]]


def speed(runs: list[Run]) -> float:
    return sum(run.decoded_tokens for run in runs) / sum(run.decode_seconds for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("prompts", type=Path, help="JSON Lines in Spec-Bench's format")
    parser.add_argument("--per-kind", type=int, default=3)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    arguments = parser.parse_args()

    from intel_spec.text.tokenizer import encode_prompt, load_tokenizer

    bundle, tokenizer = arguments.bundle, load_tokenizer(arguments.bundle)
    contestants = {
        "GenAI plain": GenAI(bundle),
        # A CPU with bf16 uses it by default, and there f32 with INT8 activations may be faster.
        "GenAI plain, f32": GenAI(bundle, {"INFERENCE_PRECISION_HINT": "f32"}),
        "intel-spec plain": IntelSpec(bundle, {"speculate": False}),
        "intel-spec": IntelSpec(bundle),
    }
    warm_up = encode_prompt(tokenizer, "Describe a bicycle.")
    workers = {name: Worker(contestant, warm_up) for name, contestant in contestants.items()}
    runs = defaultdict(list)
    for number, text in enumerate(read_prompts(arguments.prompts, arguments.per_kind), 1):
        print(f"prompt {number}", file=sys.stderr)
        for name, worker in workers.items():
            runs[name].append(worker.run(encode_prompt(tokenizer, text), arguments.max_new_tokens))

    baseline = max(speed(each) for name, each in runs.items() if name.startswith("GenAI"))
    print(
        "| Engine | Tokens/s | Against GenAI's best | Peak GB, not file-backed |\n|---|---|---|---|"
    )
    for name, each in runs.items():
        peak = workers[name].peak_bytes / 1e9
        print(f"| {name} | {speed(each):.1f} | {speed(each) / baseline:.2f}x | {peak:.2f} |")
    pairs = zip(runs["intel-spec"], runs["intel-spec plain"], strict=True)
    equal = [fast.tokens == plain.tokens for fast, plain in pairs]
    print(f"\nSpeculation gave plain decoding's tokens on {sum(equal)} of {len(equal)} prompts.")


if __name__ == "__main__":
    main()
