"""A budget for healing, and the text that it buys."""

from dataclasses import dataclass

from intel_spec.training.samples import Sample

DEFAULT_LOSS = "kl"
WRITING_SHARE = 0.5  # of a budget in minutes


@dataclass(frozen=True)
class Healing:
    """This is the loss and the budget of one distillation."""

    loss: str
    minutes: float | None
    tokens: int | None


@dataclass(frozen=True)
class Lessons:
    """Lessons are the target's answers, split three ways."""

    held_out: list[Sample]  # only for reporting the gain
    validation: list[Sample]  # for choosing the best step
    training: list[Sample]
    seconds: float  # that the target took to write the training text, now or earlier
