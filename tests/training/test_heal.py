from dataclasses import replace

import numpy as np
import pytest
import torch

from intel_spec.export.writing.corpus import write_lessons
from intel_spec.training import distil
from intel_spec.training.distil import Trainer, distillation_loss
from intel_spec.training.heal import heal
from intel_spec.training.inference import guess_answers
from intel_spec.training.lessons import Healing, Lessons
from intel_spec.training.samples import Sample, Shard
from support.tiny import tiny_model

KL = Healing("kl", minutes=None, tokens=10**6)


@pytest.fixture(scope="module")
def lessons():
    teacher, samples = tiny_model(), []
    for tokens in np.random.default_rng(0).integers(0, 24, (56, 60)):
        with torch.no_grad():
            probs, ids = teacher(torch.tensor(tokens[None, :-1])).logits[0].softmax(-1).topk(32)
        samples.append(Sample(tokens, ids.numpy(), probs.numpy()))
    return Lessons(samples[:8], samples[8:16], samples[16:], seconds=0)


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    """So that the scores are the same on a CPU that has bf16."""
    monkeypatch.setattr(distil, "cpu_features", list)


def damaged():
    """Only its layers differ from the teacher's."""
    model = tiny_model()
    model.model.layers = tiny_model(noise=0.3).model.layers
    return model


@torch.no_grad()
def agreement(model, samples):
    """How often its best token is the teacher's, measured without the code under test."""
    logits = model(torch.tensor(np.array([each.tokens[:-1] for each in samples]))).logits
    return np.mean(logits.argmax(-1).numpy() == [each.top_ids[:, 0] for each in samples])


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def test_the_losses_equal_their_definitions():
    sample = Sample(np.zeros(2), np.array([[2, 0]]), np.array([[0.6, 0.3]], np.float32))
    logits = torch.tensor([[0.2, 0.1, 0.4, 0.3]]).log()
    kl = 0.6 * np.log(0.6 / 0.4) + 0.3 * np.log(0.3 / 0.2) + 0.1 * np.log(0.1 / 0.4)
    assert distillation_loss(logits, sample, "kl").item() == pytest.approx(kl, rel=1e-5)
    assert distillation_loss(logits, sample, "tv").item() == pytest.approx(0.3, rel=1e-5)
    padded = Sample(np.zeros(2), np.array([[2, 9]]), sample.top_probs)
    assert distillation_loss(logits, padded, "tv").item() == pytest.approx(0.2, rel=1e-5)


@pytest.mark.parametrize("loss", ["kl", "tv"])
def test_healing_raises_held_out_acceptance(lessons, tmp_path, loss):
    model = damaged()
    before = agreement(model, lessons.held_out)
    outcome = heal(model, lessons, Healing(loss, None, 10**6), tmp_path / "state")
    after = agreement(model, lessons.held_out)
    assert after > before + 0.05
    assert outcome["acceptance_before"] == pytest.approx(before, abs=0.003)
    assert outcome["acceptance_after"] == pytest.approx(after, abs=0.003)


def test_the_held_out_text_chooses_nothing_and_may_show_a_loss(lessons, tmp_path):
    """The damaged model wrote this held-out text itself, so no training can raise its score."""
    own = [
        replace(each.sample, top_ids=each.best[:, None])
        for each in guess_answers(damaged(), lessons.held_out)
    ]
    model, usual = damaged(), damaged()
    outcome = heal(model, replace(lessons, held_out=own), KL, tmp_path / "state")
    heal(usual, lessons, KL, tmp_path / "usual")
    assert same_weights(model, usual)
    assert outcome["acceptance_after"] < outcome["acceptance_before"] == 1


def test_harmful_training_keeps_the_starting_weights(lessons, tmp_path, monkeypatch):
    monkeypatch.setattr(distil, "_PEAK_RATE", 5.0)
    model = damaged()
    outcome = heal(model, lessons, KL, tmp_path / "state")
    assert outcome["acceptance_after"] == outcome["acceptance_before"]
    assert same_weights(model, damaged())


def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(lessons, tmp_path, monkeypatch):
    unbroken, resumed, steps, step = damaged(), damaged(), [], Trainer.step
    expected = heal(unbroken, lessons, KL, tmp_path / "unbroken")

    def counted_step(trainer, *arguments):
        steps.append(trainer.record.steps)
        if len(steps) == 23:
            raise KeyboardInterrupt
        step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", counted_step)
    with pytest.raises(KeyboardInterrupt):
        heal(damaged(), lessons, KL, tmp_path / "state")
    outcome = heal(resumed, lessons, KL, tmp_path / "state")
    assert 15 < steps[23] <= 22
    for figure in "acceptance_before", "acceptance_after":
        assert outcome[figure] == expected[figure]
    assert same_weights(resumed, unbroken)


def test_a_budget_in_minutes_ends_the_training(lessons, tmp_path):
    assert heal(damaged(), lessons, Healing("kl", 1e-9, None), tmp_path / "state")["steps"] == 1


@pytest.mark.parametrize(("minutes", "tokens", "samples"), [(1, None, 12), (None, 300, 6)])
def test_the_target_writes_within_the_budget(lessons, minutes, tokens, samples):
    class TenSecondShards:
        held_out = validation = unload = list

        def shards(self):
            while True:
                yield Shard(lessons.training[:4], seconds=10)

    assert len(write_lessons(TenSecondShards(), Healing("kl", minutes, tokens)).training) == samples
