"""Heads on static shapes, held to the same heads in OpenVINO's graph."""

import pytest

from intel_spec import Session, export_bundle
from intel_spec.decoding.runner import Feed
from intel_spec.models.layers.description import Tap
from support.checks import manifest_of, open_runner
from support.heads import CONFIGS, first_logits, relative_error, save_head

PROMPT, NEW = list(range(20, 60)), {"max_new_tokens": 24}


@pytest.fixture(scope="module", params=CONFIGS)
def head(request, checkpoint, tmp_path_factory):
    return save_head(tmp_path_factory.mktemp("head"), checkpoint(), request.param)


def test_a_head_guesses_as_on_openvino_also_after_trees(checkpoint, exported, head):
    pytest.importorskip("openvino")
    floats = {"weight_format": "fp32", "draft_weight_format": "fp32"}
    theirs = Session(exported(checkpoint(), draft_model=head, **floats))
    ours = Session(checkpoint(), draft_model=head, backend="torch", max_batch=2)
    text = PROMPT * 7  # which takes several chunks, and a second bucket
    due = ours.generate(text, speculate=False, **NEW).token_ids
    assert ours.generate(text, draft_tree=True, **NEW).token_ids == due
    for prompt in text + due, PROMPT[:3]:
        assert relative_error(first_logits(ours, prompt), first_logits(theirs, prompt)) < 1e-3


def test_a_kept_path_has_the_chains_states(checkpoint):
    taps = Tap(0), Tap(1, "normed"), Tap(1, "keys"), Tap(0, "values")
    runner = open_runner(checkpoint(), backend="torch", taps=taps, max_batch=2)
    tree, chain = runner.open(), runner.open()
    runner.forward([Feed(tree, 0, PROMPT[:6], 6, [-1, 0, 0, 2, 2, 4])])
    runner.keep_path(tree, 1, [2, 4, 5])
    runner.forward([Feed(chain, 0, [PROMPT[n] for n in (0, 2, 4, 5)])])
    assert runner.states(chain, 0, 4).shape == (4, 2 * 128 + 2 * 64)
    assert relative_error(runner.states(tree, 0, 4), runner.states(chain, 0, 4)) < 1e-5


@pytest.mark.parametrize("is_lazy", "01")
def test_a_bundle_for_gaudi_has_its_head(checkpoint, head, bridge, monkeypatch, tmp_path, is_lazy):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", is_lazy)
    small = {"device": "hpu", "max_context": 64, "max_batch": 1, "report": False}
    bundle = export_bundle(tmp_path, model=checkpoint(), draft_model=head, **small)
    assert manifest_of(bundle)["draft"]["quantization"]["weight_format"] == "bf16"
    session = Session(bundle, device="hpu")
    session.warm_up()
    graphs = bridge.graphs
    assert session.generate(PROMPT, num_assistant_tokens=3, **NEW).stats.drafted_tokens > 24
    assert bridge.graphs == graphs
    on_cpu = Session(checkpoint(), draft_model=head, device="cpu", backend="torch")
    assert relative_error(first_logits(session, PROMPT), first_logits(on_cpu, PROMPT)) < 0.05


def test_a_head_is_trained_and_measured_on_the_torch_runners_states(checkpoint, prompts, tmp_path):
    options = {"train_head": True, "heal_tokens": 300, "max_context": 128, "max_batch": 1}
    bundle = export_bundle(tmp_path, model=checkpoint(), device="xpu", dataset=prompts, **options)
    assert 0 <= manifest_of(bundle)["report"]["acceptance"] < 1
    session = Session(bundle)
    fast = session.generate(PROMPT, num_assistant_tokens=2, **NEW)
    assert fast.stats.drafted_tokens
    assert fast.token_ids == session.generate(PROMPT, speculate=False, **NEW).token_ids
