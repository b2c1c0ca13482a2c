"""Guesses a diffusion model's next steps, by taking them with a smaller one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from intel_spec.decoding.diffusion.denoising import BlockRequest, BlockState
from intel_spec.decoding.diffusion.exact import steps_of
from intel_spec.decoding.diffusion.feeds import grid, text_feed
from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.leases import Lease, common_length
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import MOST_BLOCK_TOKENS, Feed, Runner
from intel_spec.decoding.scopes import Scope
from intel_spec.drafting.combined import Guesser


@dataclass
class _Progress:
    first: int  # the token of the text that is at position 0
    settled: int  # up to here, the slot has the text itself, or can get it from another
    lease: Lease | None = None


class DiffusionGuesser(Guesser):
    """Each of its guesses is a step, and its backlog counts blocks."""

    def __init__(self, runner: Runner, prefixes: PrefixCache, size: int) -> None:
        self._runner, self._prefixes, self._size = runner, prefixes, size
        self._progress: dict[Hashable, _Progress] = {}

    def backlog(self, request: DraftRequest, draft: Draft) -> int | None:
        assert isinstance(request, BlockRequest)
        progress, (text, state) = self._progress_of(request), self._ahead(request, draft)
        # The next step may end a block, which adds two to the target's pass.
        checked = state.start - request.state.start + (len(draft) + 3) * self._size
        length = len(text) + self._size
        if (
            state.start >= request.end
            or (draft and request.copies and checked > MOST_BLOCK_TOKENS)
            or length > self._runner.limits.context
            or not (progress.lease or self._prefixes.fitting([length]))
        ):
            return None
        return (length - self._known(progress, text)) // self._size

    def skip_to(self, request: DraftRequest, first: int) -> None:
        assert isinstance(request, BlockRequest)
        self.release(request.sequence)
        first = max(0, min(first, request.state.start))
        self._progress[request.sequence] = _Progress(first - first % self._size, 0)

    def guess(self, unfinished: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        asks = {}
        for request, draft in unfinished:
            if isinstance(request, BlockRequest) and self.backlog(request, draft):
                text, state = self._ahead(request, draft)
                asks[request.sequence] = request, state, self._feed(request, text, state)
        self._prefixes.make_room()
        logits, steps = self._runner.forward([feed for *_, feed in asks.values()]), {}
        for (request, state, _), rows in zip(asks.values(), logits, strict=True):
            progress = self._progress_of(request)
            assert progress.lease
            progress.lease.cached = self._whole(len(progress.lease.tokens))
            progress.settled = self._whole(request.state.start - progress.first)
            steps[request.sequence] = request.denoising.advance(state, rows, 0, request.rule)
        return [[steps[ask.sequence]] if ask.sequence in steps else [] for ask, _ in unfinished]

    def release(self, sequence: Hashable) -> None:
        progress = self._progress.pop(sequence, None)
        if progress and (lease := progress.lease):
            lease.cached = min(lease.cached, progress.settled)
            self._prefixes.finish(lease)

    def _progress_of(self, request: DraftRequest) -> _Progress:
        if request.sequence not in self._progress:
            reusable = self._prefixes.reusable(request.tokens, request.scope)
            self._progress[request.sequence] = _Progress(0, self._whole(reusable))
        return self._progress[request.sequence]

    def _ahead(self, request: BlockRequest, draft: Draft) -> tuple[list[int], BlockState]:
        """Gives the text that it reads, with the blocks that it has guessed, and the next state."""
        text = list(request.tokens[self._progress_of(request).first : request.state.start])
        states = [request.state, *(step.state for step in steps_of(draft))]
        text += (token for each in states if each.is_whole for token in each.ids(0))
        return text, states[-1].next_to_run

    def _known(self, progress: _Progress, text: Sequence[int]) -> int:
        lease, settled = progress.lease, progress.settled
        guessed = lease.tokens[settled : lease.cached] if lease else ()
        return self._whole(settled + common_length(guessed, text[settled:], len(guessed)))

    def _feed(self, request: BlockRequest, text: list[int], state: BlockState) -> Feed:
        """Reads a long text in pieces first, since a feed with a mask must stay whole."""
        progress, size = self._progress_of(request), self._size
        if lease := progress.lease:
            lease.cached, lease.tokens = self._known(progress, text), text
        else:
            scope = Scope() if progress.first else request.scope
            lease = progress.lease = self._prefixes.acquire(text, scope, fresh=0)
            progress.settled = lease.cached = self._whole(lease.cached)
        tokens, piece = [*text, *state.ids(request.denoising.mask)], MOST_BLOCK_TOKENS

        def up_to(end: int, scored: int) -> Feed:
            start = lease.cached
            return text_feed(lease.slot, start, tokens[start:end], grid(start, end, size), scored)

        while len(text) - lease.cached >= piece:
            self._prefixes.make_room()
            self._runner.forward([up_to(lease.cached + piece, 0)])
            lease.cached += piece
        return up_to(len(tokens), size)

    def _whole(self, length: int) -> int:
        return length - length % self._size
