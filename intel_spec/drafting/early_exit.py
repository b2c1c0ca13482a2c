"""Guesses from the target's first layers and its own head (LayerSkip), in its own cache."""

from collections.abc import Hashable, Sequence

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.runner import Feed, Ids, Runner
from intel_spec.drafting.combined import Guesser
from intel_spec.drafting.model import guesses_from


class EarlyExitGuesser(Guesser):
    """This guesser writes past the target's cached tokens, where the target's pass writes again."""

    def __init__(self, runner: Runner, token_ids: Ids) -> None:
        """`runner` shares the target's slots."""
        self._runner = runner
        self._token_ids = token_ids
        self._read: dict[Hashable, tuple[int, int]] = {}  # committed tokens, and tokens fed

    def backlog(self, request: DraftRequest, draft: Draft) -> int:
        return len(request.tokens) + len(draft) - self._start(request)

    def skip_to(self, request: DraftRequest, first: int) -> None:
        """It is never far behind."""

    def guess(self, unfinished: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        feeds = []
        for ask, draft in unfinished:
            assert ask.lease
            start, committed = self._start(ask), len(ask.tokens)
            tokens = [*ask.tokens[start:], *(g.token for g in draft[max(0, start - committed) :])]
            feeds.append(Feed(ask.lease.slot, start, tokens))
            self._read[ask.sequence] = committed, start + len(tokens)
        return [
            guesses_from(logits, self._token_ids, *pair)
            for logits, pair in zip(self._runner.forward(feeds), unfinished, strict=True)
        ]

    def release(self, sequence: Hashable) -> None:
        self._read.pop(sequence, None)

    def _start(self, request: DraftRequest) -> int:
        assert request.lease
        committed, fed = self._read.get(request.sequence, (0, 0))
        return fed if committed == len(request.tokens) else request.lease.cached
