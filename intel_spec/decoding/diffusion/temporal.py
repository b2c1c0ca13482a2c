"""SimSD as it is published, which checks a block's whole trajectory at once. It changes the text.

The draft fills a block of masks. The target reads those guesses and then the masks again, and each
mask sees only what the draft had revealed before it. The first miss is replaced, and ends it.
"""

import bisect
from dataclasses import replace

import numpy as np

from intel_spec.decoding.diffusion.denoising import BlockState, Denoising
from intel_spec.decoding.diffusion.exact import BlockGeneration, steps_of
from intel_spec.decoding.diffusion.feeds import with_copies
from intel_spec.decoding.drafter import Draft
from intel_spec.decoding.generation import Round, Task
from intel_spec.decoding.leases import Lease
from intel_spec.decoding.runner import Feed, Ids, Limits, NotFiniteError, is_finite
from intel_spec.decoding.verification import Guess


class TemporalGeneration(BlockGeneration):
    """Its blocks end where its rounds did, so no other sequence may use its cache."""

    _copies_blocks = False

    def __init__(self, denoising: Denoising, task: Task, limits: Limits, model_name: str) -> None:
        super().__init__(denoising, task, limits, model_name)
        length = len(self.tokens)
        self._ends = [*range(denoising.size, length, denoising.size), length]  # of its blocks

    @property
    def fresh(self) -> int:
        return 1

    def seat(self, lease: Lease) -> None:
        super().seat(lease)
        lease.cached = max(end for end in (0, *self._ends) if end <= lease.cached)

    def feed(self, draft: Draft, most: int | None) -> Feed:
        assert self.lease
        size, mask, start = self._denoising.size, self._denoising.mask, len(self.tokens)
        if self.is_reading:  # even the first token waits for a draft
            fitting = bisect.bisect(self._ends, self.lease.cached + max(size, most or start))
            self.is_reading = self._ends[fitting - 1] < start
            return self._text_up_to(self._ends[fitting - 1])
        guesses, times = self._trajectory(draft)
        ids = [guess.token if guess else mask for guess in guesses]
        feed = with_copies(self._text_up_to(start), [(start, ids), (start, [mask] * size)])
        assert feed.mask is not None
        is_earlier, is_later = times < times[:, None], times > times[:, None]
        feed.mask[-2 * size :, -2 * size :] = np.block(
            [[~is_later, is_later], [is_earlier, ~is_earlier]]
        )
        return replace(feed, num_logits=size)

    def _follow(self, checked: Round) -> int:
        start, tokens = len(self.tokens), list[int]()
        for place, guess in enumerate(self._trajectory(checked.draft)[0]):
            if not is_finite(checked.logits, place):
                raise NotFiniteError
            tokens.append(self.task.rule.decide(checked.logits, place, start + place, guess))
            if not guess or tokens[-1] != guess.token:
                break
            self._guessed.add(start + place)
        self._write(tokens)
        self._ends.append(len(self.tokens))
        self._state = self._first_state()
        return len(checked.draft)

    def _trajectory(self, draft: Draft) -> tuple[list[Guess | None], Ids]:
        """Gives each place's guess, and the step that made it. A draft may have stopped short."""
        size = self._denoising.size
        guesses: list[Guess | None] = [None] * size
        times = np.full(size, size)
        for time, step in enumerate(steps_of(draft)):
            for place, guess in step.revealed.items():
                guesses[place], times[place] = guess, time
        return guesses, times

    def _first_state(self) -> BlockState:
        return BlockState(len(self.tokens), (None,) * self._denoising.size)

    def _blocks(self, start: int, end: int) -> Ids:
        return np.searchsorted(self._ends, np.arange(start, end), "right")
