"""Guesses from a smaller model that shares the target's tokenizer."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import (
    Feed,
    Floats,
    HostLogits,
    Ids,
    Logits,
    NotFiniteError,
    Ranking,
    Runner,
    is_finite,
    readable,
)
from intel_spec.decoding.verification import Guess
from intel_spec.drafting.slot import DraftSlot

logger = logging.getLogger(__name__)


@dataclass
class _Progress:
    reusable: int  # what an earlier sequence has left of the text
    slot: DraftSlot | None = None
    first: int = 0  # the token of the text that is at position 0
    committed: int = 0  # up to here, the slot has the text itself and no guesses


@dataclass(frozen=True)
class LaterLogits:
    """Logits without their first rows."""

    logits: Logits
    skipped: int

    def best(self, row: int) -> int:
        return self.logits.best(self.skipped + row)

    def confidence(self, row: int) -> float:
        return self.logits.confidence(self.skipped + row)

    def top(self, row: int, count: int) -> Ranking:
        return self.logits.top(self.skipped + row, count)

    def row(self, row: int) -> Floats:
        return self.logits.row(self.skipped + row)


def guesses_from(
    logits: Logits,
    token_ids: Ids,
    request: DraftRequest,
    draft: Draft,
    foreseen: Sequence[int] = (),
) -> Draft:
    """The guess after the draft, and one more for each that equals what was foreseen."""
    guesses: Draft = []
    for row, token in enumerate((*foreseen, None)):
        if guess := _guess_from(LaterLogits(logits, row), token_ids, request, draft + guesses):
            guesses.append(guess)
        if not guess or guess.token != token:
            break
    return guesses


def _guess_from(
    logits: Logits, token_ids: Ids, request: DraftRequest, draft: Draft
) -> Guess | None:
    if not is_finite(logits, 0):
        raise NotFiniteError
    rule, position = request.rule, len(request.tokens) + len(draft)
    guide = request.guide
    if guide and (allowed := guide.allowed_after([each.token for each in draft])) is not None:
        if not (allowed := allowed[token_ids]).any():
            return None
        logits = HostLogits(np.where(allowed, logits.row(0)[: len(token_ids)], -np.inf)[None])
    guess = rule.guess(logits, token_ids, len(request.tokens), position)
    if guess and (count := request.lookahead.rivals):
        return replace(guess, rivals=rule.rivals(guess, logits, token_ids, position, count))
    return guess


class ModelGuesser:
    """This guesser runs a draft model, in a cache of its own."""

    def __init__(
        self,
        runner: Runner,
        token_ids: Ids,
        prefixes: PrefixCache | None = None,
        cost: CostCurve | None = None,
    ) -> None:
        """`token_ids` gives the target's id for each leading column of the runner's logits.

        `cost` learns what its encoder takes.
        """
        self._runner, self._cost = runner, cost
        self._token_ids = token_ids
        self._prefixes = prefixes or PrefixCache(runner)
        self._progress: dict[Hashable, _Progress] = {}
        self._has_mentioned_context = False

    def backlog(self, request: DraftRequest, draft: Draft) -> int | None:
        progress = self._progress_of(request)
        length = len(request.tokens) + len(draft) - progress.first
        if length > (context := self._runner.limits.context):
            if length - len(draft) > context and not self._has_mentioned_context:
                logger.warning("The draft model stops guessing past its %d tokens.", context)
                self._has_mentioned_context = True
            return None
        if progress.slot:
            return length - progress.slot.known(*self._unread(request, draft))
        return length - progress.reusable if self._prefixes.fitting([length]) else None

    def is_cold(self, request: DraftRequest) -> bool:
        has_input = request.scope and request.scope.encoder_input is not None
        return bool(has_input) and self._progress_of(request).slot is None

    def skip_to(self, request: DraftRequest, first: int) -> None:
        self.release(request.sequence)
        self._progress[request.sequence] = _Progress(0, None, first, first)

    def guess(self, unfinished: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        feeds = {
            ask.sequence: self._feed(ask, draft)
            for ask, draft in unfinished
            if self.backlog(ask, draft)
        }
        self._prefixes.make_room()
        logits = self._runner.forward([feed for _, feed in feeds.values()])
        for slot, _ in feeds.values():
            slot.fed()
        by_sequence = dict(zip(feeds, logits, strict=True))
        return [
            guesses_from(rows, self._token_ids, ask, draft, self._foreseen(ask, draft))
            if (rows := by_sequence.get(ask.sequence))
            else []  # another sequence took the last slot
            for ask, draft in unfinished
        ]

    def release(self, sequence: Hashable) -> None:
        progress = self._progress.pop(sequence, None)
        if progress and progress.slot:
            progress.slot.release()

    def _progress_of(self, request: DraftRequest) -> _Progress:
        if request.sequence not in self._progress:
            reusable = self._prefixes.reusable(request.tokens, request.scope)
            self._progress[request.sequence] = _Progress(reusable)
        return self._progress[request.sequence]

    def _unread(self, request: DraftRequest, draft: Draft) -> tuple[int, list[int]]:
        """A position of the slot's, and the text and draft from there on."""
        progress, vocabulary = self._progress_of(request), self._runner.limits.vocabulary
        start = max(progress.first, min(progress.committed, len(request.tokens)))
        guesses = draft[max(0, start - len(request.tokens)) :]
        tail = [*request.tokens[start:], *(guess.token for guess in guesses)]
        return start - progress.first, readable(tail, vocabulary)

    def _foreseen(self, request: DraftRequest, draft: Draft) -> list[int]:
        limits, first = self._runner.limits, self._progress_of(request).first
        room = limits.context - (len(request.tokens) + len(draft) - first)
        return readable(request.foreseen[:room], limits.vocabulary)

    def _feed(self, request: DraftRequest, draft: Draft) -> tuple[DraftSlot, Feed]:
        progress, (start, tail) = self._progress_of(request), self._unread(request, draft)
        if progress.slot is None:
            source = request.scope.encoder_input if request.scope else None
            spent = source.seconds if source else 0.0
            progress.slot = DraftSlot(self._prefixes, tail, request.scope)
            if source and self._cost and source.seconds > spent:
                # The first run is slow. Taken at face value, it would bar a second.
                self._cost.opening = (source.seconds - spent) * (1 if self._cost.opening else 0.5)
        progress.committed = len(request.tokens)
        committed, foreseen = progress.committed - progress.first, self._foreseen(request, draft)
        return progress.slot, progress.slot.feed(start, tail, committed, foreseen)
