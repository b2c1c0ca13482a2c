"""The guesses that cost nothing: forced tokens, lookups, and the target's successors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.runner import Logits
from intel_spec.decoding.scopes import Client, Scope
from intel_spec.decoding.verification import ROOT, Guess, parent_of
from intel_spec.drafting.lookup import EarlierAnswers, SuffixIndex
from intel_spec.drafting.successors import KEPT, Successors, Table

_LEAST_CHANCE = 0.05
_MOST_OWNERS = 8  # whose tables are kept, at up to 40 MB each


@dataclass
class _Tables:
    successors: Successors
    answers: EarlierAnswers | None = None


class SharedLookups:
    """What earlier sequences have left for the hints of later ones that have the same owner."""

    def __init__(self, habits: Table | None = None) -> None:
        self._habits = habits
        self._of_owner: Callable[[Client | None], _Tables] = functools.lru_cache(_MOST_OWNERS)(
            lambda _: _Tables(Successors(habits), EarlierAnswers())
        )

    def tables_for(self, scope: Scope | None) -> _Tables:
        """Accepted guesses show in counts and in time, so strangers' texts give none."""
        if scope and not (scope.client and scope.client.is_named):
            return _Tables(Successors(self._habits))
        return self._of_owner(scope.client if scope else None)


class Hinter:
    """This finds one sequence's hints. Only a policy with rivals gets successors."""

    def __init__(self, request: DraftRequest, shared: SharedLookups) -> None:
        self._index = SuffixIndex(request.prediction, request.lookahead.longest_match)
        tables = shared.tables_for(request.scope)
        self._successors = tables.successors
        self._answers = tables.answers if request.lookahead.remembers else None
        self._tokens, self._start = request.tokens, len(request.tokens) - 1
        self._length, self._known = 0, dict[tuple[int, ...], Guess | None]()

    def hint(self, request: DraftRequest, draft: Draft) -> Guess | None:
        """A round asks several times about the same draft."""
        if self._length != len(request.tokens):
            self._tokens, self._length, self._known = request.tokens, len(request.tokens), {}
        if (path := tuple(guess.token for guess in draft)) not in self._known:
            self._known[path] = self._find(request, draft)
        return self._known[path]

    def finish(self) -> None:
        if self._answers:
            self._answers.add(self._tokens, self._start)

    def _look_up(self, tokens: Sequence[int], draft: Draft) -> Guess | None:
        own = self._index.guess(tokens, draft)
        earlier = self._answers.guess(tokens, draft) if self._answers else None
        return earlier if earlier and (not own or earlier.confidence > own.confidence) else own

    def _find(self, request: DraftRequest, draft: Draft) -> Guess | None:
        guide = request.guide
        if guide and (forced := guide.forced_after([each.token for each in draft])) is not None:
            return Guess(forced, 1.0, origin="grammar")
        found = self._look_up(request.tokens, draft)
        if not request.lookahead.rivals:
            return found
        *_, before, last = (ROOT, *request.tokens[-2:], *(guess.token for guess in draft[-2:]))
        guesses = {
            token: Guess(token, chance, origin="successor")
            for token, chance in self._successors.after((before, last))
            if chance >= _LEAST_CHANCE
        }
        if found:
            same = guesses.get(found.token)
            guesses[found.token] = found.seconded(same) if same else found
        if len(guesses) < 2:
            return next(iter(guesses.values()), None)
        best, *others = sorted(guesses.values(), key=lambda guess: -guess.confidence)
        return replace(best, rivals=tuple(others))

    def learn(self, request: DraftRequest, draft: Draft, logits: Logits) -> None:
        if not request.lookahead.rivals:
            return
        *_, before, last = (ROOT, *request.tokens[-2:])
        tokens = [last, *(guess.token for guess in draft)]
        befores = [before, *(tokens[parent_of(draft, n) + 1] for n in range(len(draft)))]
        for row, pair in enumerate(zip(befores, tokens, strict=True)):
            ranking = logits.top(row, KEPT)
            if ranking[0][1] > 0:  # a damaged model's is NaN
                self._successors.learn(pair, ranking)
