"""A real model from the hub to text, through the commands. `make test-real` runs it."""

import json

import pytest

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Tell a long story about a lighthouse keeper who repairs clocks."


def test_smollm2_answers_sensibly_and_the_same_with_speculation(library, cli, tmp_path):
    """The draft is the same model at INT4, which disagrees often enough."""
    status, _, messages = cli("export", "-m", MODEL, "--draft-model", MODEL, tmp_path / "out")
    assert status == 0, messages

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
