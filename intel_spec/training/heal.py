"""Distils a draft on the target's own answers, within a budget."""

import random
import time
from pathlib import Path

from transformers import PreTrainedModel

from intel_spec.models.storage.bundle import Json
from intel_spec.progress import say
from intel_spec.training.distil import Trainable, TrainableModel, Trainer
from intel_spec.training.lessons import WRITING_SHARE, Healing, Lessons
from intel_spec.training.samples import Sample

_STEP_SAMPLES = 2
_EVALUATIONS = 8
_SAVE_SECONDS = 300


def heal(model: PreTrainedModel, lessons: Lessons, healing: Healing, state: Path) -> Json:
    """Trains in place, and leaves the model as it came but for its layers."""
    outcome = teach(trainable := TrainableModel(model), lessons, healing, state)
    trainable.finish()
    return outcome


def teach(trainable: Trainable, lessons: Lessons, healing: Healing, state: Path) -> Json:
    """`state` is a file from which a run that was killed goes on."""
    trainer = Trainer(trainable, healing.loss, lessons.validation)
    before = trainer.acceptance_on(lessons.held_out)
    if state.exists():
        trainer.resume(state)
    record, batches = trainer.record, _batches(lessons.training, trainable.epochs)
    seconds = float("inf")
    if healing.minutes:
        seconds = max(60 * healing.minutes - lessons.seconds, 60 * healing.minutes * WRITING_SHARE)

    def progress() -> float:
        return min(1.0, max(record.steps / len(batches), record.seconds / seconds))

    say(f"  validation acceptance before healing: {record.start:.3f}")
    began = time.perf_counter() - record.seconds
    saved_progress, saved_seconds = progress(), record.seconds
    while progress() < 1:
        trainer.step(batches[record.steps], progress())
        record.seconds = time.perf_counter() - began
        due = min(1, saved_progress + 1 / _EVALUATIONS)
        if progress() >= due or record.seconds > saved_seconds + _SAVE_SECONDS:
            score = trainer.evaluate()
            trainer.save(state)
            say(f"  {progress():4.0%}  step {record.steps}  validation acceptance {score:.3f}")
            saved_progress, saved_seconds = progress(), record.seconds
    if trainable.keeps_best:
        trainer.restore_best()
    after = trainer.acceptance_on(lessons.held_out)
    say(f"  held-out acceptance: {before:.3f} before healing, {after:.3f} after")
    if trainable.keeps_best and record.best == record.start:
        say("  Healing did not help, so the draft keeps its weights.")
    return {
        "loss": healing.loss,
        "tokens": sum(sample.answer_length for sample in lessons.training),
        "steps": record.steps,
        "writing_seconds": round(lessons.seconds),
        "training_seconds": round(record.seconds),
        "acceptance_before": before,
        "acceptance_after": after,
    }


def _batches(samples: list[Sample], epochs: int) -> list[list[Sample]]:
    shuffler = random.Random(0)
    order = [each for _ in range(epochs) for each in shuffler.sample(samples, len(samples))]
    return [order[at : at + _STEP_SAMPLES] for at in range(0, len(order), _STEP_SAMPLES)]
