"""Gives each engine's KL from the float model, so that none wins by being coarser.

python benchmarks/accuracy.py BUNDLE --prompts PROMPTS.jsonl --ik-llama-cpp SERVER TARGET

llama-perplexity must lie beside each llama-server.
"""

import argparse
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
import torch
from peers import add_peer_arguments
from transformers import AutoModelForCausalLM, AutoTokenizer

from intel_spec.bench.prompts import choose_entries
from intel_spec.decoding.runner import Feed, Runner
from intel_spec.engines.dispatch import load_runner
from intel_spec.export.conversion.compress import model_inputs
from intel_spec.models.storage.bundle import open_bundle
from intel_spec.routing.choice import route_here

# llama-perplexity scores the second half of each chunk, down to 16 nats below the best token.
CHUNK, CHUNKS, DEPTH = 256, 2, 16
SCORED = slice(CHUNK // 2, CHUNK - 1)


@dataclass(frozen=True)
class Sample:
    text: str
    chunks: list[list[int]]
    expected: np.ndarray  # the float32 checkpoint's logits at the scored positions


def read_sample(checkpoint: str, prompts: str) -> Sample:
    text = "\n\n".join(entry.messages[0][1] for entry in choose_entries(prompts, 1))
    tokens = AutoTokenizer.from_pretrained(checkpoint).encode(text)
    chunks = [tokens[n * CHUNK : (n + 1) * CHUNK] for n in range(CHUNKS)]
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
        expected = model(torch.tensor(chunks)).logits[:, SCORED].flatten(0, 1).numpy()
    return Sample(text, chunks, expected)


def logits_of(runner: Runner, tokens: list[int], step: int = CHUNK) -> np.ndarray:
    slot, rows = runner.open(), []
    for start in range(0, len(tokens), step):
        piece = tokens[start : start + step]
        [logits] = runner.forward([Feed(slot, start, piece, len(piece))])
        rows += [logits.row(row) for row in range(len(piece))]
    runner.release(slot)
    return np.array(rows)


def llama_logits(paths: list[Path], sample: Sample, *flags: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "text"), Path(folder, "logits")
        source.write_text(sample.text, encoding="utf-8")
        command = [paths[0].with_name("llama-perplexity"), "-m", paths[1], "-f", source, *flags]
        command += ["-c", str(CHUNK), "--chunks", str(CHUNKS), "--kl-divergence-base", result]
        subprocess.run(command, check=True, capture_output=True)
        data = result.read_bytes()[len("_logits_") :]
    _, vocabulary, _, *tokens = np.frombuffer(data, np.int32, 3 + CHUNK * CHUNKS)
    if tokens != [token for chunk in sample.chunks for token in chunk]:
        raise SystemExit(f"{paths[0]} cuts the text into other tokens.")
    row = [("scale", "f4"), ("least", "f4"), ("steps", "u2", (vocabulary + vocabulary % 2,))]
    rows = np.frombuffer(data, row, offset=4 * (3 + len(tokens)))
    return rows["steps"][:, :vocabulary] * rows["scale"][:, None]


def mean_kl(expected: np.ndarray, actual: np.ndarray) -> float:
    due, given = (
        torch.tensor(np.maximum(each - each.max(1, keepdims=True), -DEPTH)).double().log_softmax(1)
        for each in (expected, actual)
    )
    return float((due.exp() * (due - given)).sum(1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--prompts", required=True, help="JSON Lines, as in Spec-Bench")
    add_peer_arguments(parser)
    arguments = parser.parse_args()
    bundle = open_bundle(arguments.bundle)
    sample = read_sample(bundle.manifest["target"]["source"], arguments.prompts)
    chunks, expected = sample.chunks, sample.expected

    print("| Engine | Mean KL from float32 | 64 at once equal 64 steps |\n|---|---|---|")
    for formats in {}, {"activation_format": "int16"}, {"cache_format": "int8"}:
        runner, _ = load_runner(route_here(bundle.target, device="cpu", **formats))
        rows = [logits_of(runner, chunk) for chunk in chunks]
        kl = mean_kl(expected, np.concatenate([each[SCORED] for each in rows]))
        equal = np.array_equal(rows[0][:64], logits_of(runner, chunks[0][:64], 1))
        print(f"| intel-spec {formats or ''} | {kl:.5f} | {equal} |", flush=True)
    # GenAI hands out no logits, so its IR runs on its plugin with the same defaults.
    stock = ov.Core().compile_model(bundle.target.graph, "CPU")
    rows = [stock.create_infer_request().infer(model_inputs(c, stock))[0][0] for c in chunks]
    print(f"| OpenVINO | {mean_kl(expected, np.concatenate([r[SCORED] for r in rows])):.5f} | |")
    peers = ("llama.cpp", arguments.llama_cpp), ("ik_llama.cpp", arguments.ik_llama_cpp, "-rtr")
    for name, paths, *flags in peers:
        if paths:
            print(f"| {name} | {mean_kl(expected, llama_logits(paths, sample, *flags)):.5f} | |")


if __name__ == "__main__":
    main()
