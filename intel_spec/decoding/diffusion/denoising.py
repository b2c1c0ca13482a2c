"""The states of a block, and the four ways to go from one to the next."""

import math
from dataclasses import dataclass, field
from typing import assert_never

import numpy as np

from intel_spec.decoding.drafter import DraftRequest
from intel_spec.decoding.runner import Logits, NotFiniteError, is_finite
from intel_spec.decoding.sampling import Filters
from intel_spec.decoding.settings import Strategy
from intel_spec.decoding.verification import Guess, Rule


@dataclass(frozen=True)
class BlockState:
    """A block that is being written. Equal states have equal logits, whatever their steps."""

    start: int  # its position in the text
    tokens: tuple[int | None, ...]  # None is a mask
    step: int = field(default=0, compare=False)

    @property
    def is_whole(self) -> bool:
        return None not in self.tokens

    @property
    def next_to_run(self) -> "BlockState":
        """Gives itself, or after a whole block the masks of the next."""
        size = len(self.tokens)
        return BlockState(self.start + size, (None,) * size) if self.is_whole else self

    def ids(self, mask: int) -> list[int]:
        return [mask if token is None else token for token in self.tokens]


@dataclass(frozen=True, kw_only=True)
class Step(Guess):
    """One step of denoising. A draft's steps are what the lookahead counts as guesses."""

    state: BlockState  # that it leaves
    revealed: dict[int, Guess]  # by their places in the block


@dataclass(frozen=True)
class Denoising:
    """Says how many masks each step reveals, and which."""

    size: int  # of a block
    mask: int  # the token that stands for one
    steps: int
    strategy: Strategy
    confidence_threshold: float
    entropy_bound: float

    def advance(self, state: BlockState, logits: Logits, first_row: int, rule: Rule) -> Step:
        rows = {n: first_row + n for n, token in enumerate(state.tokens) if token is None}
        if not all(is_finite(logits, row) for row in rows.values()):
            raise NotFiniteError
        picks = {n: rule.pick(logits, row, state.start + n, state.step) for n, row in rows.items()}
        revealed = {n: picks[n] for n in self._choose(picks, state.step, logits, first_row)}
        tokens = [revealed[n].token if n in revealed else t for n, t in enumerate(state.tokens)]
        return Step(
            revealed[min(revealed)].token,
            math.prod(each.confidence for each in revealed.values()),
            state=BlockState(state.start, tuple(tokens), state.step + 1),
            revealed=revealed,
        )

    def _choose(self, picks: dict[int, Guess], step: int, logits: Logits, first: int) -> list[int]:
        due = self.size // self.steps + (step < self.size % self.steps)
        likeliest = sorted(picks, key=lambda n: -picks[n].confidence)
        match self.strategy:
            case "sequential":
                return list(picks)[:due]
            case "low_confidence_static":
                return likeliest[:due]
            case "low_confidence_dynamic":
                sure = sum(each.confidence > self.confidence_threshold for each in picks.values())
                return likeliest[: max(due, sure)]
            case "entropy_bounded":
                entropies = {
                    n: (each.draft_probs or Filters().apply(logits.row(first + n))).entropy
                    for n, each in picks.items()
                }
                order = sorted(picks, key=entropies.__getitem__)
                within = np.cumsum([entropies[n] for n in order]) < self.entropy_bound
                return order[: max(1, within.sum())]
            case _:
                assert_never(self.strategy)


@dataclass(frozen=True, kw_only=True)
class BlockRequest(DraftRequest):
    """This asks a diffusion draft for the steps that follow a state."""

    denoising: Denoising
    state: BlockState
    end: int  # no block that starts here or later is wanted
    copies: bool  # whether the target's pass will grow by a copy of the block for each step
