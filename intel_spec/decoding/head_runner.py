"""What a drafting head needs of its target, and offers to a guesser."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from intel_spec.decoding.runner import Floats, HostLogits, Slot

# read: the target's states enter the head's cache. step: the head goes on by itself.
# follow: a token biases the next row of a block.
Stage = Literal["read", "step", "follow"]


@dataclass(frozen=True)
class Rows:
    """These are one sequence's part in a pass of a head."""

    slot: Slot
    place: int  # of its first row in the cache, which forgets all from there on
    position: int  # of that row in the text
    tokens: Sequence[int]
    states: Floats | None  # one for each token, unless they are a block
    scored: int = 1  # how many of the last rows get an outcome


@dataclass(frozen=True)
class Outcome:
    """An outcome is what a head's pass gives for one sequence."""

    logits: HostLogits
    states: Floats  # for the next stage. After "follow", the logit of the guess's chance, if any


@runtime_checkable
class HeadRunner(Protocol):
    """This runner runs the stages of a drafting head."""

    def run(self, stage: Stage, parts: Sequence[Rows]) -> list[Outcome]: ...


@runtime_checkable
class TappedRunner(Protocol):
    """This runner keeps some hidden states beside each cached token."""

    def states(self, slot: Slot, start: int, end: int) -> Floats:
        """Gives a row for each of these cached tokens, with all its taps side by side."""
