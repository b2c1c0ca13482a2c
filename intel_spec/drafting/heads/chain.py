"""Guesses one token at a time, each from the state that the step before has made."""

import time
from collections.abc import Sequence

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.head_runner import Outcome, Rows
from intel_spec.decoding.leases import common_length
from intel_spec.drafting.heads.base import HeadGuesser, after
from intel_spec.drafting.model import guesses_from

_MOST_BEHIND = 3  # lookups in a row. Each costs it a step that the lookahead has not priced


class ChainGuesser(HeadGuesser):
    """This guesser runs a head that takes one step for each guess."""

    def _reaches(self, request: DraftRequest, draft: Draft) -> bool:
        progress = self._progress_of(request)
        stepped = len(progress.path) if progress.length == len(request.tokens) else 0
        return len(draft) - stepped <= _MOST_BEHIND

    def _begin(self, asks: Sequence[DraftRequest], unread: Sequence[Rows]) -> list[Outcome]:
        outcomes = self.runner.run("read", unread)
        if self.head.manner == "chain":
            return outcomes
        steps = [
            after(rows, rows.tokens[-1:], rows.states[-1:, : self.head.carried_width])
            for rows in unread
            if rows.states is not None
        ]
        return self.runner.run("step", steps)

    def _guess(self, asks: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        wanted = [(self._progress_of(ask), [each.token for each in draft]) for ask, draft in asks]
        for progress, tokens in wanted:
            known = common_length(progress.path, tokens, len(tokens))
            del progress.path[known:], progress.outcomes[known + 1 :]
        moves = self.head.manner == "chain"  # an assistant stays where the text ends
        while behind := [(p, tokens[len(p.path)]) for p, tokens in wanted if p.path != tokens]:
            started = time.perf_counter()
            steps = [p.rows(len(p.path) * moves, [n], p.outcomes[-1].states) for p, n in behind]
            outcomes = self.runner.run("step", steps)
            for (progress, token), outcome in zip(behind, outcomes, strict=True):
                progress.path.append(token)
                progress.outcomes.append(outcome)
            self.cost.observe([1] * len(steps), time.perf_counter() - started)
        return [
            guesses_from(progress.outcomes[-1].logits, self.token_ids, *ask)
            for (progress, _), ask in zip(wanted, asks, strict=True)
        ]
