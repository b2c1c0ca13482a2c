import shutil

import numpy as np
import pytest
import torch

from intel_spec import Session, export_bundle
from intel_spec.decoding.runner import Feed
from intel_spec.export.direct.checkpoint import DirectCheckpoint
from intel_spec.models.head_folders import as_draft_of, find_built_in
from intel_spec.models.sources import find_source
from intel_spec.training.distil import Trainer
from intel_spec.training.heads.network import Network
from intel_spec.training.heads.trainable import bebop_loss
from support.checks import manifest_of
from support.heads import add_built_in, first_logits, relative_error, save_head
from support.tiny import byte_tokenizer, tiny_model

pytestmark = pytest.mark.usefixtures("library")

PROMPT = list(range(20, 60))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Its embeddings outweigh its layers, or a short training would find nothing to learn."""
    model, folder = tiny_model("qwen3_5_text"), tmp_path_factory.mktemp("mtp")
    model.get_input_embeddings().weight.data *= 30
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return add_built_in(folder)


def test_bebops_loss_equals_its_definition():
    chances = torch.tensor([0.5, 0.9]), torch.tensor([0.4, 0.5]), torch.tensor([0.5])
    assert bebop_loss(chances).item() == pytest.approx(1 - (0.7 + 0.325 + 0.1) / 3)


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_training_unrolls_the_steps_that_the_executor_takes(
    kind, checkpoint, hybrid, exported, tmp_path
):
    target = find_source(hybrid if kind == "mtp" else checkpoint())
    named = {} if kind == "mtp" else {"draft_model": save_head(tmp_path, checkpoint())}
    head = as_draft_of(find_source(tmp_path), target) if named else find_built_in(target)
    session = Session(exported(target.folder.path, draft_weight_format="int8", **named))
    own, whole = (
        {
            n: torch.from_numpy(t.floats())
            for n, t in DirectCheckpoint.open(each, None).tensors.items()
        }
        for each in (head, target)
    )
    runner, tokens = session.models.pair().target.runner, PROMPT + PROMPT[:2]
    runner.forward([Feed(slot := runner.open(), 0, tokens)])
    states, output = (
        torch.from_numpy(runner.states(slot, 0, len(tokens) - 1)),
        (whole | own)["lm_head.weight"],
    )
    starts = [torch.tensor([len(PROMPT) - 2, 7, 9][:count]) for count in (3, 2, 1)]
    steps = Network(head.head, own, whole["model.embed_tokens.weight"], output).unroll(
        states, torch.tensor(tokens), starts
    )
    for due, actual in zip(steps, first_logits(session, PROMPT), strict=True):
        assert relative_error(actual, due[0].numpy()) < 0.05


@pytest.mark.parametrize(("kind", "loss"), [("EAGLE-3", "kl"), ("EAGLE-3", "bebop"), ("MTP", "kl")])
def test_a_trained_head_guesses_better_and_leaves_the_text_as_it_is(
    kind, loss, checkpoint, hybrid, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "intel_spec.training.heads.trainable._TUNING_RATE", 1e-3
    )  # this one is random
    target = hybrid if kind == "MTP" else checkpoint()
    export_bundle(
        tmp_path,
        model=target,
        train_head=True,
        heal_tokens=5000,
        heal_loss=loss,
        draft_vocab_size=250,
        full_report=True,  # which reads the same held-out answers as the training does
    )
    manifest, session = manifest_of(tmp_path), Session(tmp_path)
    healing = manifest["draft"]["healing"]
    assert (manifest["draft"]["head"], healing["loss"]) == (kind, loss)
    assert healing["acceptance_after"] > healing["acceptance_before"] + 0.05
    assert manifest["report"]["acceptance"] == pytest.approx(healing["acceptance_after"], abs=0.08)
    for sampling in {}, {"seed": 1, "temperature": 0.7}:
        accepted = drafted = 0
        # The tiny target is nearly flat, so a greedy guess is right about once in a hundred.
        for text in "Explain why", "Explain how", "Why is", "Tell me":
            chat = [{"role": "user", "content": text}]
            plain, fast = (
                session.generate(chat, max_new_tokens=200, **each, **sampling)
                for each in ({"speculate": False}, {"num_assistant_tokens": 2})
            )
            assert fast.token_ids == plain.token_ids
            accepted += fast.stats.accepted_tokens
            drafted += fast.stats.drafted_tokens
        assert 0 < accepted < drafted


@pytest.mark.parametrize(
    "draft", [{"train_head": True}, {"draft_model": "self", "drop_layers": "1"}]
)
def test_trained_floats_outlive_the_cache_and_later_exports(
    checkpoint, tmp_path, monkeypatch, draft
):
    monkeypatch.setenv("INTEL_SPEC_CACHE", str(tmp_path / "cache"))
    options = {"model": checkpoint(), "report": False, "overwrite": True}
    for _ in range(2):
        out = export_bundle(tmp_path / "out", heal_tokens=300, **options, **draft)
    converted = (out / "draft/openvino_model.bin").read_bytes()
    shutil.rmtree(tmp_path / "cache")
    export_bundle(out, **options)
    [trained] = (out / "trained").iterdir()
    export_bundle(out, draft_model=trained, **options)
    assert (out / "draft/openvino_model.bin").read_bytes() == converted


def test_a_killed_training_resumes_and_ends_as_an_unbroken_one(checkpoint, tmp_path, monkeypatch):
    options = {"model": checkpoint(), "train_head": True, "heal_tokens": 1500, "report": False}
    unbroken, steps, step = export_bundle(tmp_path / "unbroken", **options), [], Trainer.step

    def counted_step(trainer, *arguments):
        steps.append(trainer.record.steps)
        if len(steps) == 9:
            raise KeyboardInterrupt
        step(trainer, *arguments)

    monkeypatch.setenv("INTEL_SPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Trainer, "step", counted_step)
    with pytest.raises(KeyboardInterrupt):
        export_bundle(tmp_path / "out", **options)
    resumed = export_bundle(tmp_path / "out", **options)
    assert 4 < steps[9] <= 8
    np.testing.assert_array_equal(
        *(first_logits(Session(each), PROMPT) for each in (unbroken, resumed))
    )
