"""Plain diffusion decoding, and the exact form of SimSD, which gives the same ids.

A pass reads a copy of the block for its present state, and one for each state that the draft has
guessed. The target then steps for as long as it comes to a state whose logits it has.
"""

import time
from collections.abc import Sequence

from intel_spec.decoding.diffusion.denoising import BlockRequest, BlockState, Denoising, Step
from intel_spec.decoding.diffusion.feeds import grid, text_feed, with_copies
from intel_spec.decoding.drafter import Draft
from intel_spec.decoding.generation import Generation, Round, Task
from intel_spec.decoding.leases import Lease
from intel_spec.decoding.runner import Feed, Ids, Limits, Logits, NotFiniteError
from intel_spec.decoding.verification import Origin

# After the lookahead has declined. Asking takes 0.1 ms, which a very small model would feel.
_REST_SECONDS = 0.02


class BlockGeneration(Generation):
    """This commits a block at a time. The pass that begins a block also caches the one before."""

    _copies_blocks = True

    def __init__(self, denoising: Denoising, task: Task, limits: Limits, model_name: str) -> None:
        super().__init__(task, limits, model_name)
        self._denoising = denoising
        self._state = self._first_state()
        self._guessed: set[int] = set()  # the positions that the draft has revealed first
        self._has_asked, self._rests_until = False, 0.0

    @property
    def fresh(self) -> int:
        return len(self.tokens) - self._state.start

    def seat(self, lease: Lease) -> None:
        """A token's keys depend on the rest of its block."""
        lease.cached -= lease.cached % self._denoising.size
        super().seat(lease)

    def draft_request(self, batch: int) -> BlockRequest | None:
        task, state = self.task, self._state
        self._has_asked = not self.is_reading and time.perf_counter() >= self._rests_until
        if not (task.lookahead and self.lease and self._has_asked):
            return None
        return BlockRequest(
            self,
            self.tokens,
            self._max_length - state.start + len(state.tokens),
            task.rule,
            task.lookahead,
            batch=batch,
            scope=task.scope,
            denoising=self._denoising,
            state=state,
            end=self._max_length if self._copies_blocks else state.start + 1,
            copies=self._copies_blocks,
        )

    def feed(self, draft: Draft, most: int | None) -> Feed:
        """Whole blocks come first, so that those of them that hold are in their places."""
        if piece := self._piece_of_prompt(most):
            return piece
        states = [step.state for step in steps_of(draft)]
        whole = [token for each in states if each.is_whole for token in each.ids(0)]
        runs = self._state, *(each.next_to_run for each in states)
        copies = [(each.start, each.ids(self._denoising.mask)) for each in runs]
        return with_copies(self._text_up_to(self._state.start, whole), copies)

    def receive(self, feed: Feed, draft: Draft, logits: Logits, seconds: Sequence[float]) -> None:
        assert self.lease
        self.lease.cached = min(feed.start + len(feed.tokens), self._state.start)
        if feed.num_logits:
            self._begin_round(draft, logits, seconds)
            self.stats.drafted_tokens += sum(len(each.revealed) for each in steps_of(draft))
            self.stats.target_passes += 1

    def verify(self) -> None:
        assert self._round
        checked, is_first = self._round, not self.stats.new_tokens
        try:
            accepted = self._follow(checked)
        except NotFiniteError:
            raise NotFiniteError(self._model_name) from None
        if is_first:  # they have all come at once
            self.stats.decoded_tokens, self.stats.decode_seconds = 0, 0.0
        if self.task.lookahead and self._has_asked and not self.finish_reason:
            self.task.lookahead.observe(checked.draft, accepted)
            if not checked.draft:
                self._rests_until = time.perf_counter() + _REST_SECONDS
        self._round = None

    def _follow(self, checked: Round) -> int:
        """Returns how many of the draft's steps it has passed."""
        assert self.lease
        steps, size, copy = steps_of(checked.draft), self._denoising.size, 0
        copies = {step.state: number for number, step in enumerate(steps, 1)}
        while not self.finish_reason:
            step = self._denoising.advance(self._state, checked.logits, copy * size, self.task.rule)
            state, self._state = step.state, step.state.next_to_run
            if state in copies:
                copy = copies[state]
                self._guessed.update(state.start + place for place in step.revealed)
            if state.is_whole:
                self._write(state.ids(0)[len(self.tokens) - state.start :])
            if state not in copies:
                break
            if state.is_whole and len(self.tokens) == self._state.start:
                self.lease.cached += size
        return copy

    def _write(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            origin: Origin | None = "model" if len(self.tokens) in self._guessed else None
            self.stats.accepted_tokens += origin is not None
            self._append(token, origin)
            self._ask_stop()
            if self.finish_reason:
                break
        self._guessed.clear()

    def _piece_of_prompt(self, most: int | None) -> Feed | None:
        """Gives whole blocks, if the rest of the text and a block are too much for this pass."""
        assert self.lease
        start, end, size = self.lease.cached, self._state.start, self._denoising.size
        if not most or start == end or end + size - start <= most:
            return None
        return self._text_up_to(min(end, start + max(size, most - most % size)))

    def _text_up_to(self, end: int, guessed: Sequence[int] = ()) -> Feed:
        assert self.lease
        start = self.lease.cached
        blocks = self._blocks(start, end + len(guessed))
        return text_feed(self.lease.slot, start, [*self.tokens[start:end], *guessed], blocks)

    def _first_state(self) -> BlockState:
        """The end of the prompt opens the first block."""
        size = self._denoising.size
        known = self.tokens[len(self.tokens) - len(self.tokens) % size :]
        return BlockState(len(self.tokens) - len(known), (*known, *[None] * (size - len(known))))

    def _blocks(self, start: int, end: int) -> Ids:
        return grid(start, end, self._denoising.size)


def steps_of(draft: Draft) -> list[Step]:
    return [each for each in draft if isinstance(each, Step)]
