"""What compiles, and when."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from intel_spec import Session
from intel_spec.engines.torch.passes import Passes
from support.checks import assert_accepted_and_rejected, flat_cost, open_runner, reference_ids
from support.heads import save_head


class Counting:
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph.forward


def test_depth_and_an_early_exit_add_no_graph(checkpoint):
    counts = []
    for layers in 1, 5:
        torch._dynamo.reset()
        config = {"compile": (backend := Counting())}
        source = checkpoint(num_hidden_layers=layers)
        runner = open_runner(source, backend="torch", max_context=16, torch_config=config)
        runner.warm_up()
        counts.append(backend.graphs)
    runner.early_exit(2).warm_up()
    assert counts == [backend.graphs] * 2
    assert backend.graphs > len(list(runner.plan.shapes()))


@pytest.mark.parametrize(
    "draft",
    ["eagle3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("dspark", "model"))],
)
def test_nothing_compiles_after_warm_up_even_with_trees(checkpoint, tmp_path, monkeypatch, draft):
    is_model, backend, moves = draft == "model", Counting(), []
    draft = checkpoint(noise=0.12) if is_model else save_head(tmp_path, checkpoint(), draft)
    options = {"backend": "torch", "max_context": 300, "torch_config": {"compile": backend}}
    session = Session(checkpoint(), draft_model=draft, **options)
    assert session.generate(list(range(3, 272)), max_new_tokens=2).stats.compilations > 0
    session.warm_up()
    graphs, known, move = backend.graphs, session.models.pair().experience, Passes.move
    known.check, known.draft = flat_cost(1.0), flat_cost(0.001)
    monkeypatch.setattr(Passes, "move", lambda *given: moves.append(move(*given)))

    answers = []
    for length in range(1, 282, 20):
        prompt = np.random.default_rng(length).integers(3, 272, length).tolist()
        due = reference_ids(checkpoint(), prompt, 19)
        # A random head is never right, so a forecast makes branches that are.
        policy = (
            {"draft_tree": True, "prediction": None if is_model else due}
            if length % 40 == 1
            else {"num_assistant_tokens": 5}
        )
        answers.append(session.generate(prompt, max_new_tokens=19, **policy))
        assert answers[-1].token_ids == due
    assert backend.graphs == graphs
    assert not any(each.stats.compilations for each in answers)
    assert_accepted_and_rejected(
        max(
            (each.stats for each in answers),
            key=lambda s: s.accepted_tokens * (s.drafted_tokens - s.accepted_tokens),
        )
    )
    assert moves or not is_model


@pytest.mark.slow
def test_inductor_writes_into_our_cache_even_if_dynamo_came_first(checkpoint, tmp_path):
    program = (
        "import sys, torch._dynamo, intel_spec\n"
        "options = {'backend': 'torch', 'max_context': 4, 'torch_config': {'compile': True}}\n"
        "print(intel_spec.Session(sys.argv[1], **options).engine.compiled_cache)"
    )
    variables = os.environ | {"INTEL_SPEC_CACHE": str(tmp_path)}
    variables.pop("TORCHINDUCTOR_CACHE_DIR", None)
    said = subprocess.check_output(
        [sys.executable, "-c", program, checkpoint()], env=variables, text=True
    )
    assert said.startswith(str(tmp_path / "compiled"))
    assert list(tmp_path.glob("compiled/*/fxgraph/*"))
