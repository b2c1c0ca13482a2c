"""Times a new process from its start to its first token, beside its peers.

python benchmarks/startup.py BUNDLE [--llama-cpp PROGRAM GGUF] [--other-python PYTHON]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import in_turns

from intel_spec.text.loading import load_tokenizer

PROMPT = "Write a Python function that merges two sorted lists."
NEW_TOKENS = 16
_GENAI = """import sys, openvino_genai
pipeline = openvino_genai.LLMPipeline(sys.argv[1], "CPU")
show = lambda text: print(text, end="", flush=True)
pipeline.generate(sys.argv[2], max_new_tokens=int(sys.argv[3]), streamer=show)"""


def measure(command: list[object]) -> tuple[float, float]:
    """Returns the seconds to the first byte of output, and the peak of resident memory in GB."""
    started = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {command}")
    return seconds, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--llama-cpp", nargs=2, help="llama-completion, and the target as GGUF")
    parser.add_argument("--other-python", help="one that has another release of intel-spec")
    arguments = parser.parse_args()
    generate = ["-P", "-m", "intel_spec", "generate", "-m", arguments.bundle, "-p", PROMPT]
    generate += ["--max-new-tokens", NEW_TOKENS]
    commands = {
        "intel-spec generate": [sys.executable, *generate],
        "GenAI": [sys.executable, "-c", _GENAI, arguments.bundle, PROMPT, NEW_TOKENS],
    }
    if arguments.llama_cpp:
        program, file = arguments.llama_cpp
        chat = load_tokenizer(arguments.bundle).template.render(
            [{"role": "user", "content": PROMPT}], add_generation_prompt=True
        )
        flags = "-no-cnv", "--no-display-prompt", "--simple-io", "--temp", 0, "-n", NEW_TOKENS
        commands["llama.cpp"] = [program, "-m", file, "-p", chat, *flags]
    if arguments.other_python:
        commands["The other release"] = [arguments.other_python, *generate]
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    for turn in range(1 + arguments.repeats):
        for name, command in in_turns(commands, turn):
            runs[name].append(measure(command))

    print("| Process | To the first token, s | Peak resident memory, GB |\n|---|---|---|")
    for name, (_, *warm) in runs.items():  # the first turn fills the file cache
        seconds, gigabytes = zip(*warm, strict=True)
        spread = f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"| {name} | {spread} | {statistics.median(gigabytes):.2f} |")


if __name__ == "__main__":
    main()
