import pytest
import torch

from support.gaudi import Bridge


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def bridge(monkeypatch):
    return Bridge(monkeypatch)


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    """Without a dataset the target invents its prompts, which takes long in static shapes."""
    file = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    file.write_text("".join(f'{{"prompt": "Count from {n}."}}\n' for n in range(8)))
    return str(file)
