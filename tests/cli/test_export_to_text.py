"""A real model from the hub to text, through the commands. `make test-real` runs it."""

import json
import os
import subprocess
import sys

import pytest

from support.messages import assert_only_our_progress

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
README_PROMPT = "Write a Python function that merges two sorted lists."
STORY = "Tell a long story about a lighthouse keeper who repairs clocks."


def test_from_empty_caches_smollm2_answers_and_the_same_with_speculation(
    library, cli, capsys, tmp_path
):
    """The draft is the same model at INT4, which disagrees often enough."""
    caches = {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "INTEL_SPEC_CACHE")}

    def command(*arguments):
        """Libraries print some things only once in a process, so each command gets its own."""
        result = subprocess.run(
            [sys.executable, "-m", "intel_spec", *arguments],
            cwd=tmp_path,
            env=os.environ | caches,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout, result.stderr

    out, messages = command("export", "-m", MODEL, "--draft-model", MODEL, "out")
    assert out == f"{(tmp_path / 'out').resolve()}\n"
    assert f"Downloading {MODEL}" in messages
    assert_only_our_progress(messages)
    out, messages = command("generate", "-m", "out", "-p", README_PROMPT)
    with capsys.disabled():
        print(f"\n{README_PROMPT}\n{out}{messages}")
    assert "def merge" in out

    def generate(prompt, *flags):
        status, out, messages = cli(
            *("generate", "-m", tmp_path / "out", "-p", prompt, "--kernels", "native"),
            *("--max-new-tokens", 64, "--json", *flags),
        )
        assert status == 0, messages
        return json.loads(out)

    answer = generate("What is the capital of France? Answer in one sentence.")
    assert "capital of France is Paris." in answer["text"]
    assert "<|" not in answer["text"]
    assert answer["finish_reason"] == "stop"

    for sampling in [], ["--temperature", 0.7, "--seed", 1]:
        plain = generate(STORY, "--no-speculate", *sampling)
        fast = generate(STORY, "--num-assistant-tokens", 4, *sampling)
        assert (fast["token_ids"], fast["text"]) == (plain["token_ids"], plain["text"])
        assert len(fast["token_ids"]) == 64
        assert plain["stats"]["drafted_tokens"] == 0
        assert 0 < fast["stats"]["accepted_tokens"] < fast["stats"]["drafted_tokens"]
