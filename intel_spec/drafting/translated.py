"""Guesses from a model with another tokenizer (Universal Assisted Generation), through bytes."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import (
    Feed,
    HostLogits,
    Ids,
    Logits,
    NotFiniteError,
    Runner,
    is_finite,
    readable,
)
from intel_spec.decoding.scopes import Scope
from intel_spec.decoding.verification import Guess, SharedNoise
from intel_spec.drafting.combined import Guesser
from intel_spec.drafting.slot import DraftSlot
from intel_spec.drafting.spelling import Spelling
from intel_spec.text.byte_tokens import ByteVocabulary

_MOST_STEPS = 12  # for one guess: gpt2 needs nine for an indent of eight spaces
_RESPELLED = 32  # how far back a rejected guess may change the spelling, in tokens
_MOST_CONFIDENCE = 0.99
_FINER_FROM = 1.5  # a vocabulary this many times smaller splits many of the target's words


@dataclass
class _Progress:
    spelling: Spelling
    committed: int = 0  # the target's tokens that have been spelled
    length: int = 0  # their bytes
    asked: int = 0  # the target's position that was last guessed
    slot: DraftSlot | None = None
    end: int = 0  # the bytes of the text and the draft so far

    @property
    def ahead(self) -> bytes:
        return bytes(self.spelling.data[self.end :])


class TranslatingGuesser(Guesser):
    """This guesser lets a draft write bytes until they settle the target's next token."""

    def __init__(
        self,
        runner: Runner,
        column_ids: Ids,
        prefixes: PrefixCache,
        vocabularies: tuple[ByteVocabulary, ByteVocabulary],
        target_size: int,
        cost: CostCurve,
    ) -> None:
        """It teaches `cost` what a guess costs, since that may take several steps."""
        self._runner, self._prefixes, self._cost = runner, prefixes, cost
        self._target, self._own = vocabularies
        self._column_ids, self._target_size = column_ids, target_size
        self._progress: dict[Hashable, _Progress] = {}
        self._is_finer = len(self._target.ids) > _FINER_FROM * len(self._own.ids)
        in_target = [self._target.ids.get(self._spell(int(n)), -1) for n in column_ids]
        columns = {
            token: column for column, token in enumerate(in_target) if 0 <= token < target_size
        }
        self._shared_ids = np.array(sorted(columns))
        self._shared_columns = np.array([columns[token] for token in sorted(columns)])

    def backlog(self, request: DraftRequest, draft: Draft) -> int | None:
        """In the target's tokens, which are about as many."""
        progress = self._progress.get(request.sequence)
        unread = len(request.tokens) + len(draft) - (progress.asked if progress else 0)
        if progress and progress.slot:
            return max(1, unread) if progress.slot.has_room else None
        return unread if self._prefixes.fitting([unread]) else None

    def skip_to(self, request: DraftRequest, first: int) -> None:
        self.release(request.sequence)
        self._progress[request.sequence] = _Progress(Spelling(self._own), first, asked=first)

    def guess(self, unfinished: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        started = time.perf_counter()
        backlogs = [self.backlog(*pair) or 1 for pair in unfinished]
        rows = [(self._follow(*pair), *pair) for pair in unfinished]
        steps, waiting = 0, rows
        while steps < _MOST_STEPS and (waiting := [r for r in waiting if self._needs_more(r[0])]):
            waiting, steps = self._step(waiting), steps + 1
        if steps:  # a guess from bytes that were left over is a gift
            self._cost.observe(backlogs, time.perf_counter() - started)
        return [self._first_token(progress) for progress, _, _ in rows]

    def release(self, sequence: Hashable) -> None:
        progress = self._progress.pop(sequence, None)
        if progress and progress.slot:
            progress.slot.release()

    def _follow(self, request: DraftRequest, draft: Draft) -> _Progress:
        if request.sequence not in self._progress:
            has_bos = self._target.starts_with_bos and request.tokens[0] == self._target.bos
            self._progress[request.sequence] = _Progress(Spelling(self._own), int(has_bos))
        progress = self._progress[request.sequence]
        new = b"".join(map(self._target.piece, request.tokens[progress.committed :]))
        guesses = draft[max(0, progress.committed - len(request.tokens)) :]
        tail = new + b"".join(self._target.piece(guess.token) for guess in guesses)
        progress.spelling.follow(progress.length, tail)
        progress.end, progress.asked = progress.length + len(tail), len(request.tokens) + len(draft)
        progress.committed = max(progress.committed, len(request.tokens))
        progress.length += len(new)
        return progress

    def _needs_more(self, progress: _Progress) -> bool:
        """Whether the target's next token may be longer than what the draft has spelled."""
        last = (ahead := progress.ahead)[-1:]
        # Vocabularies of one size cut words alike, but not spaces, numbers or other scripts.
        is_open = last.isspace() or last.isdigit() or not last.isascii() or ahead.startswith(b"<")
        return not ahead or ((is_open or self._is_finer) and self._target.has_longer(ahead))

    def _step(
        self, rows: list[tuple[_Progress, DraftRequest, Draft]]
    ) -> list[tuple[_Progress, DraftRequest, Draft]]:
        """Adds a token to each spelling, and returns the rows for which it could."""
        fed = [(row, feed) for row in rows if (feed := self._feed(row[0], row[1]))]
        self._prefixes.make_room()
        grown = []
        for (row, _), logits in zip(fed, self._runner.forward([f for _, f in fed]), strict=True):
            progress, request, draft = row
            assert progress.slot
            progress.slot.fed()
            progress.spelling.unchanged = len(progress.spelling.tokens)
            position = len(request.tokens) + len(draft)
            token, confidence = self._pick(logits, request, position, progress)
            if piece := self._spell(token):
                progress.spelling.append(token, piece, confidence)
                grown.append(row)
        return grown

    def _feed(self, progress: _Progress, request: DraftRequest) -> Feed | None:
        spelling, limits = progress.spelling, self._runner.limits
        if len(spelling.tokens) > limits.context:
            spelling.keep_last(limits.context // 4)
        start = max(0, min(spelling.unchanged, len(spelling.tokens) - 1))
        tail = readable(spelling.tokens[start:], limits.vocabulary)
        if progress.slot is None and tail and self._prefixes.fitting([len(tail)]):
            progress.slot = DraftSlot(self._prefixes, tail, _respelled(request.scope))
        if not (progress.slot and tail):
            return None
        return progress.slot.feed(start, tail, len(spelling.tokens) - _RESPELLED)

    def _pick(
        self, logits: Logits, request: DraftRequest, position: int, progress: _Progress
    ) -> tuple[int, float]:
        """A sample is drawn from the tokens that both have, with the noise of the target's ids."""
        if not is_finite(logits, 0):
            raise NotFiniteError
        if isinstance(request.rule, SharedNoise) and not progress.ahead and len(self._shared_ids):
            shared = HostLogits(logits.row(0)[None, self._shared_columns])
            if guess := request.rule.guess(shared, self._shared_ids, position, position):
                column = self._shared_columns[np.searchsorted(self._shared_ids, guess.token)]
                return int(self._column_ids[column]), guess.confidence
        return int(self._column_ids[logits.best(0)]), logits.confidence(0)

    def _spell(self, token: int) -> bytes:
        if token == self._own.eos and self._target.eos is not None:
            return self._target.piece(self._target.eos)
        return self._own.piece(token)

    def _first_token(self, progress: _Progress) -> Draft:
        if not (ahead := progress.ahead):
            return []
        token, length = self._target.split(ahead)[0]
        if token >= self._target_size:
            return []
        confidence = progress.spelling.confidence(progress.end, progress.end + length)
        return [Guess(token, min(confidence, _MOST_CONFIDENCE))]


def _respelled(scope: Scope | None) -> Scope | None:
    """The ids of a client's separators mean something else to the draft."""
    if scope and scope.client:
        return replace(scope, client=replace(scope.client, separators=()))
    return scope
