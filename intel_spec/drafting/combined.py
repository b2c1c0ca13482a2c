"""Builds drafts token by token, from whichever source the policy picks."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.embedded import Embedded
from intel_spec.decoding.lookahead import RECENT_TOKENS, Situation
from intel_spec.decoding.runner import Logits
from intel_spec.decoding.verification import Guess
from intel_spec.drafting.hints import Hinter, SharedLookups


class Guesser(Protocol):
    """A guesser is a source of guesses that take time, such as a draft model or a head."""

    def backlog(self, request: DraftRequest, draft: Draft) -> int | None:
        """The tokens that it must read before its next guess. None if it has no room."""

    def is_cold(self, request: DraftRequest) -> bool:
        """Whether it must run its encoder before it can guess."""
        return False

    def skip_to(self, request: DraftRequest, first: int) -> None:
        """Takes the text to begin at its token `first`."""

    def guess(self, unfinished: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        """Continues each draft by one token or more, in one pass."""

    def release(self, sequence: Hashable) -> None: ...


class CombinedDrafter:
    """This drafter mixes a guesser's tokens with the hints that cost nothing."""

    def __init__(self, model: Guesser | None, lookups: SharedLookups | None = None) -> None:
        self._model = model
        self._lookups = lookups or SharedLookups()
        self._hinters: dict[Hashable, Hinter] = {}
        self._seen: set[Hashable] = set()

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        pairs: list[tuple[DraftRequest, Draft]] = [(request, []) for request in requests]
        unfinished = pairs
        for request in requests:
            if request.sequence not in self._seen:
                self._begin(request)
        while (asking := [pair for pair in unfinished if self._needs_model(*pair)]) and self._model:
            answers = self._model.guess([(self._foresee(*pair), pair[1]) for pair in asking])
            unfinished = [
                pair for pair, new in zip(asking, answers, strict=True) if self._extend(*pair, new)
            ]
        return [
            draft
            if request.rule.binds_guesses
            else request.lookahead.finish(draft, request.limit, partial(self._hint, request))
            for request, draft in pairs
        ]

    def learn(self, request: DraftRequest, draft: Draft, logits: Logits) -> None:
        if hinter := self._hinters.get(request.sequence):
            hinter.learn(request, draft, logits)

    def release(self, sequence: Hashable) -> None:
        if hinter := self._hinters.pop(sequence, None):
            hinter.finish()
        self._seen.discard(sequence)
        if self._model:
            self._model.release(sequence)

    def _begin(self, request: DraftRequest) -> None:
        """A draft model cannot see, so it starts after the last image."""
        self._seen.add(request.sequence)
        pieces = [n for n, token in enumerate(request.tokens) if isinstance(token, Embedded)]
        if pieces and self._model:
            self._model.skip_to(request, pieces[-1] + 1)

    def _foresee(self, request: DraftRequest, draft: Draft) -> DraftRequest:
        """Speculation for the model itself, since it too checks several tokens in one step."""
        if request.rule.binds_guesses:
            return request
        tokens = request.lookahead.foresee(draft, request.limit, partial(self._hint, request))
        return replace(request, foreseen=tokens) if tokens else request

    def _extend(self, request: DraftRequest, draft: Draft, guesses: Draft) -> bool:
        """Adds the model's guesses until the policy takes another token. Says if there were any."""
        if request.rule.binds_guesses:
            draft += guesses
            return bool(guesses)
        for guess in guesses:
            draft.append(request.lookahead.revise(guess, self._hint(request, draft)))
            if draft[-1].token != guess.token:
                break
        return bool(guesses)

    def _needs_model(self, request: DraftRequest, draft: Draft) -> bool:
        """Adds lookups to the draft until the policy ends it or asks for the model."""
        while len(draft) < request.limit:
            hint = self._hint(request, draft)
            backlog = self._model.backlog(request, draft) if self._model else None
            is_cold = bool(self._model and self._model.is_cold(request))
            source = request.scope.encoder_input if request.scope else None
            expected = source.expected_tokens if source else None
            situation = Situation(
                draft, request.limit, hint, backlog, request.batch, is_cold, expected
            )
            action = request.lookahead.next_action(situation)
            if self._model and action == "recent":
                self._model.skip_to(request, len(request.tokens) + len(draft) - RECENT_TOKENS)
            if not (hint and action == "lookup"):
                return action is not None
            draft.append(hint)
        return False

    def _hint(self, request: DraftRequest, draft: Draft) -> Guess | None:
        if not request.lookahead.looks_up:
            return None
        if request.sequence not in self._hinters:
            self._hinters[request.sequence] = Hinter(request, self._lookups)
        return self._hinters[request.sequence].hint(request, draft)
