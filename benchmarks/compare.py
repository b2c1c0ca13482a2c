"""Times intel-spec against OpenVINO GenAI on one bundle, interleaved in one run.

python benchmarks/compare.py --prompts PROMPTS.jsonl BUNDLE
"""

import argparse
import multiprocessing
import os
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Event, Thread

import psutil
from contestants import Decode, GenAI, IntelSpec, Run
from prompts import add_prompt_arguments, read_prompts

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


def speed(runs: list[Run]) -> float:
    return sum(run.decoded_tokens for run in runs) / sum(run.decode_seconds for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    add_prompt_arguments(parser)
    arguments = parser.parse_args()

    from intel_spec.text.tokenizer import encode_prompt, load_tokenizer

    bundle, tokenizer = arguments.bundle, load_tokenizer(arguments.bundle)
    contestants = {
        "GenAI plain": GenAI(bundle),
        # A CPU with bf16 uses it by default, and there f32 with INT8 activations may be faster.
        "GenAI plain, f32": GenAI(bundle, {"INFERENCE_PRECISION_HINT": "f32"}),
        "GenAI with the draft": GenAI(bundle, draft=True, options={"num_assistant_tokens": 3}),
        "intel-spec plain": IntelSpec(bundle, {"speculate": False}),
        "intel-spec": IntelSpec(bundle),
    }
    warm_up = encode_prompt(tokenizer, "Describe a bicycle.")
    workers = {name: Worker(contestant, warm_up) for name, contestant in contestants.items()}
    runs = defaultdict(list)
    prompts = read_prompts(arguments)
    for number, (_, text) in enumerate(prompts, 1):
        print(f"prompt {number}", file=sys.stderr)
        for name, worker in workers.items():
            runs[name].append(worker.run(encode_prompt(tokenizer, text), arguments.max_new_tokens))

    baseline = max(speed(each) for name, each in runs.items() if name.startswith("GenAI plain"))
    print("| Engine | Tokens/s | Against GenAI plain | By prompt | First token, s | Peak GB |")
    print("|---" * 6 + "|")
    for name, each in runs.items():
        spread = sorted(speed([run]) for run in each if run.decoded_tokens)
        first = statistics.mean(run.first_token_seconds for run in each)
        print(
            f"| {name} | {speed(each):.1f} | {speed(each) / baseline:.2f}x "
            f"| {spread[0]:.1f} to {spread[-1]:.1f} | {first:.2f} "
            f"| {workers[name].peak_bytes / 1e9:.2f} |"
        )
    print("\n| Kind | Against intel-spec plain |\n|---|---|")
    for kind in dict(prompts):
        fast, plain = (
            speed([run for run, (its, _) in zip(runs[name], prompts, strict=True) if its == kind])
            for name in ("intel-spec", "intel-spec plain")
        )
        print(f"| {kind} | {fast / plain:.2f}x |")
    pairs = zip(runs["intel-spec"], runs["intel-spec plain"], strict=True)
    equal = [fast.tokens == plain.tokens for fast, plain in pairs]
    print(f"\nSpeculation gave plain decoding's tokens on {sum(equal)} of {len(equal)} prompts.")


if __name__ == "__main__":
    main()
