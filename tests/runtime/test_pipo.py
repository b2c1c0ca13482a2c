"""PIPO models against the recipe's network. tests/vendors/pipo_makers.py has their makers' code."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from intel_spec import IntelSpecError, Session, export_bundle
from intel_spec.decoding.pairs import pairs_of
from intel_spec.training.distil import Trainer
from intel_spec.training.pipo.network import Lora, PairedNetwork
from intel_spec.training.pipo.trainable import TrainablePairs
from support.checks import FINE, assert_accepted_and_rejected, assert_frees_all, manifest_of
from support.manners import PAD, edit_config, save_pipo
from support.tiny import load_model, save_checkpoint
from support.weights import dequantized

TOKENS = np.random.default_rng(0).integers(3, 259, 460).tolist()
HALF = {"pipo_conf_threshold": 0.5}

pytestmark = pytest.mark.usefixtures("library")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_pipo(tmp_path_factory.mktemp("pipo"))


@pytest.fixture(scope="module")
def session(source, exported):
    with Session(exported(source)) as opened:
        yield opened


@torch.no_grad()
def network_of(source, export):
    network, held = PairedNetwork(load_model(source), {}), load_file(source / "model.safetensors")
    network.load_state_dict({n: t for n, t in held.items() if "model." not in n}, strict=False)
    for name, values in dequantized(export):
        is_added = name.split(".")[1:2] in (["mtp"], ["compressor"], ["confidence_head"])
        module = network.get_submodule(name.removeprefix("model.") if is_added else name)
        (module.base if isinstance(module, Lora) else module).weight.copy_(torch.tensor(values))
    return network.eval()


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3", "qwen2", "llama"])
@pytest.mark.parametrize("length", [20, 21])
@torch.no_grad()
def test_it_writes_what_a_network_without_a_cache_would(tmp_path, exported, kind, length):
    source = save_pipo(tmp_path, kind, "linear")
    network, pairs, due = network_of(source, exported(source)), pairs_of(TOKENS[:length], PAD), []
    while len(due) < 24:
        states = network.states(torch.tensor(pairs))
        tokens = [int(network.lm_head(states[-1]).argmax())]
        firsts = torch.tensor([first for first, _ in pairs[1:]] + tokens)
        own, confidences = network.second(states, firsts)
        second = int(network.lm_head(own[-1]).argmax())
        tokens += [second] if due and confidences[-1] >= 0 and second != PAD else []
        due, pairs = due + tokens, pairs + pairs_of(tokens, PAD)
    with Session(exported(source), **FINE) as session:
        answer = session.generate(TOKENS[:length], max_new_tokens=24, **HALF)
    assert answer.token_ids == due[:24]
    assert answer.stats.new_tokens == answer.stats.target_passes + answer.stats.accepted_tokens
    assert answer.stats.accepted_tokens


def test_the_threshold_decides_which_second_tokens_stay(session):
    always, half, usual = (
        session.generate(TOKENS[:20], max_new_tokens=61, **options).stats
        for options in ({"pipo_conf_threshold": 0}, HALF, {})
    )
    assert always.accepted_tokens == 30 > half.accepted_tokens > usual.accepted_tokens
    assert_accepted_and_rejected(half)
    assert session.draft_engine is None


def test_a_batch_and_a_reused_prefix_change_nothing(session):
    prompts, options = [TOKENS[:451], TOKENS[:150], TOKENS[5:12]], HALF | {"max_new_tokens": 30}
    alone = [session.generate(each, use_cache=False, **options).token_ids for each in prompts]
    for _ in range(2):
        answers = [each.complete() for each in [session.stream(p, **options) for p in prompts]]
        assert [each.token_ids for each in answers] == alone
    assert answers[0].stats.cached_tokens == 450
    assert_frees_all(session)
    assert not session.models.pair().target.runner.writer.runner.pages.pages_in_use


def test_prefixes_of_pairs_outlast_the_process(source, exported, tmp_path):
    answers = []
    for _ in range(2):
        with Session(exported(source), prefix_dir=tmp_path) as session:
            answers.append(session.generate(TOKENS, max_new_tokens=20, **HALF))
    assert answers[0].token_ids == answers[1].token_ids
    assert answers[1].stats.cached_tokens > 400


def test_a_schema_binds_both_tokens(session):
    schema = {"enum": ["a rather long word", "another long word"]}
    answer = session.generate("Say", json_schema=schema, logprobs=1, pipo_conf_threshold=0)
    assert json.loads(answer.text) in schema["enum"]
    assert answer.stats.accepted_tokens


def test_int4_runs_it_too(source, exported):
    with Session(exported(source, weight_format="int4")) as session:
        assert_accepted_and_rejected(session.generate(TOKENS[:20], max_new_tokens=60, **HALF).stats)


def test_it_is_a_model_of_its_own(source, session, tmp_path):
    llama, gated = save_checkpoint(tmp_path / "llama"), save_pipo(tmp_path / "gated")
    edit_config(gated, compressor_type="gated")
    training = {"model": llama, "train_pipo": True, "heal_tokens": 9}
    for attempt, message in [
        (lambda: Session(source, draft_model=llama), "neither takes a draft nor is one"),
        (lambda: Session(llama, draft_model=source), "neither takes a draft nor is one"),
        (lambda: Session(source, draft_model="self"), "neither takes a draft nor is one"),
        (lambda: export_bundle(tmp_path / "out", **training, exporter="optimum"), "no exporter"),
        (lambda: export_bundle(tmp_path / "out", **training, full_report=True), "does not apply"),
        (lambda: Session(source, kernels="stock"), "only on the native kernels"),
        (lambda: Session(gated), "compressor_type='gated'"),
        (lambda: session.generate([1], prediction=[1]), "does not apply to this PIPO model"),
        (lambda: export_bundle(tmp_path / "out", model=llama, train_pipo=True), "needs a budget"),
    ]:
        with pytest.raises(IntelSpecError, match=message):
            attempt()


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_the_recipe_runs_both_stages_and_resumes(tmp_path, monkeypatch, capfd, kind):
    backbone = save_checkpoint(tmp_path / "backbone", kind, max_position_embeddings=64)
    options = {"model": backbone, "train_pipo": True, "heal_tokens": 700}
    step, roll_out, rollouts = Trainer.step, TrainablePairs._roll_out, []

    def killed(self, samples, progress):
        if progress > 0.5:
            raise KeyboardInterrupt
        step(self, samples, progress)

    with mock.patch.object(Trainer, "step", killed), pytest.raises(KeyboardInterrupt):
        export_bundle(tmp_path / "out", **options)
    monkeypatch.setattr(
        TrainablePairs, "_roll_out", lambda *given: rollouts.append(1) or roll_out(*given)
    )
    bundle = export_bundle(tmp_path / "out", **options)
    assert "Resuming from step" in capfd.readouterr().err
    outcome = manifest_of(bundle)["target"]["healing"]
    assert rollouts
    assert outcome["acceptance_after"] > outcome["acceptance_before"]
    assert 1 < outcome["backbone_perplexity"] < outcome["paired_perplexity"]
    [adapter] = (bundle / "trained").iterdir()
    again = export_bundle(tmp_path / "again", model=backbone, adapter=str(adapter))
    texts = [Session(each).generate([5, 6, 7], max_new_tokens=20).text for each in (bundle, again)]
    assert texts[0] == texts[1]
    assert Session(bundle).models.route.info.form == "PIPO model"
