"""What a client's texts become in the prompt, on every API."""

import pytest

from support.puppet import Puppet

TEXTS = "Multiply by 12", "34 is the number"
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def puppet(bundle):
    return Puppet(bundle)


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_text_parts_stay_apart(puppet, path, role):
    kind, key = ("input_text", "input") if path == "responses" else ("text", "messages")
    turn = {"role": role, "content": [{"type": kind, "text": text} for text in TEXTS]}
    limit = {} if path == "responses" else {"max_tokens": 4}
    puppet.scripts[:] = ["a"]
    puppet.http.post(f"/v1/{path}", json={key: [HI, turn, HI], **limit}).raise_for_status()
    assert "Multiply by 12 34 is the number" in " ".join(puppet.prompts[-1].split())
