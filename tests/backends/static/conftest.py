import pytest
import torch

from support.gaudi import Bridge


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def bridge(monkeypatch):
    return Bridge(monkeypatch)
