"""Keeps a head's cache up with the committed tokens, whatever the kind of head."""

import abc
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.head_runner import HeadRunner, Outcome, Rows, TappedRunner
from intel_spec.decoding.leases import Lease
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import Floats, Ids
from intel_spec.decoding.scopes import Scope
from intel_spec.drafting.combined import Guesser
from intel_spec.models.heads.description import DraftHead


@dataclass
class Progress:
    """This is how far a head has read one sequence.

    Each row of the cache is made of a token's state and the token after it. So a lease on some
    tokens holds one row fewer, and the newest token's state is never needed.
    """

    first: int  # the token of the text that is in the cache's first row
    reusable: int = 0  # the tokens that an earlier sequence has left
    lease: Lease | None = None
    length: int = 0  # of the text when it last read
    path: list[int] = field(default_factory=list)  # the guesses that it has stepped through since
    outcomes: list[Outcome] = field(default_factory=list)  # before each of those, and after all

    def rows(self, ahead: int, tokens: Sequence[int], states: Floats) -> Rows:
        """Gives rows that start this far after those of the text."""
        assert self.lease
        position = self.length - 1 + ahead
        return Rows(self.lease.slot, position - self.first, position, tokens, states)


@dataclass(eq=False)
class HeadGuesser(Guesser):
    """This is the base of the guessers that read the target's hidden states."""

    head: DraftHead
    runner: HeadRunner
    prefixes: PrefixCache
    token_ids: Ids  # for each column of its logits
    target: TappedRunner
    cost: CostCurve
    _progress: dict[Hashable, Progress] = field(default_factory=dict)

    def backlog(self, request: DraftRequest, draft: Draft) -> int | None:
        progress = self._progress_of(request)
        length = len(request.tokens) - progress.first
        lease = progress.lease
        if not (self._reaches(request, draft) and (lease or self.prefixes.fitting([length]))):
            return None
        return max(1, length - max(1, lease.cached if lease else progress.reusable))

    def skip_to(self, request: DraftRequest, first: int) -> None:
        self.release(request.sequence)
        self._progress[request.sequence] = Progress(max(0, min(first, len(request.tokens) - 2)))

    def guess(self, unfinished: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        # A sequence may have taken the last slot since another was told that there is one.
        asks = [
            (ask, draft)
            for ask, draft in unfinished
            if self.backlog(ask, draft) and self._seat(ask)
        ]
        self.prefixes.make_room()
        self._catch_up([ask for ask, _ in asks if self._progress_of(ask).length != len(ask.tokens)])
        guesses = dict(zip((ask.sequence for ask, _ in asks), self._guess(asks), strict=True))
        return [guesses.get(ask.sequence, []) for ask, _ in unfinished]

    def release(self, sequence: Hashable) -> None:
        progress = self._progress.pop(sequence, None)
        if progress and (lease := progress.lease):
            self.prefixes.finish(lease)

    @abc.abstractmethod
    def _reaches(self, request: DraftRequest, draft: Draft) -> bool:
        """Says whether it can guess what follows this draft."""

    @abc.abstractmethod
    def _begin(self, asks: Sequence[DraftRequest], unread: Sequence[Rows]) -> list[Outcome]:
        """Reads these rows, and makes the outcome from which each first guess comes."""

    @abc.abstractmethod
    def _guess(self, asks: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]: ...

    def _progress_of(self, request: DraftRequest) -> Progress:
        if request.sequence not in self._progress:
            reusable = self.prefixes.reusable(request.tokens, request.scope)
            self._progress[request.sequence] = Progress(0, reusable)
        return self._progress[request.sequence]

    def _seat(self, request: DraftRequest) -> Lease:
        """Rows from within a text depend on what came before, so they are no one else's prefix."""
        progress = self._progress_of(request)
        text = request.tokens[progress.first :] if progress.first else request.tokens
        if not progress.lease:
            progress.lease = self.prefixes.acquire(
                text, Scope() if progress.first else request.scope
            )
        progress.lease.tokens = text
        return progress.lease

    def _catch_up(self, asks: Sequence[DraftRequest]) -> None:
        if not asks:
            return
        started, unread = time.perf_counter(), list(map(self._unread, asks))
        for ask, outcome in zip(asks, self._begin(asks, unread), strict=True):
            progress = self._progress_of(ask)
            assert progress.lease
            progress.length, progress.path, progress.outcomes = len(ask.tokens), [], [outcome]
            progress.lease.cached = progress.length - progress.first
        self.cost.observe([len(each.tokens) for each in unread], time.perf_counter() - started)

    def _unread(self, request: DraftRequest) -> Rows:
        progress, end = self._progress_of(request), len(request.tokens) - 1
        assert progress.lease
        assert request.lease
        start = min(progress.first + max(0, progress.lease.cached - 1), end - 1)
        states = self.target.states(request.lease.slot, start, end)
        tokens, scored = request.tokens[start + 1 :], int(self.head.manner == "chain")
        return Rows(progress.lease.slot, start - progress.first, start, tokens, states, scored)


def after(rows: Rows, tokens: Sequence[int], states: Floats | None, scored: int = 1) -> Rows:
    count = len(rows.tokens)
    return Rows(rows.slot, rows.place + count, rows.position + count, tokens, states, scored)
