"""Guesses from a smaller model that shares the target's tokenizer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.runner import Feed, Ids, Runner, Slot
from intel_spec.decoding.verification import Guess


@dataclass
class _Cache:
    """What a slot holds: committed tokens, then guesses that may since have been rejected."""

    slot: Slot
    first: int = 0  # the token of the text that is at position 0
    committed: int = 0
    guesses: list[int] = field(default_factory=list)

    def usable(self, tokens: Sequence[int], draft: Draft) -> int:
        """How many cached tokens still hold. The last token is always fed, for its logits."""
        end, ahead = self.committed, len(self.guesses)
        following = [*tokens[end : end + ahead], *(guess.token for guess in draft)]
        for cached, token in zip(self.guesses, following, strict=False):
            if cached != token:
                break
            end += 1
        return min(end, len(tokens) + len(draft) - 1)


class ModelGuesser:
    def __init__(self, runner: Runner, token_ids: Ids) -> None:
        """`token_ids` gives the target's id for each leading column of the runner's logits."""
        self._runner = runner
        self._token_ids = token_ids
        self._caches: dict[Hashable, _Cache] = {}

    def backlog(self, request: DraftRequest, draft: Draft) -> int | None:
        """The tokens that it must read before its next guess. None if it has no room."""
        length = len(request.tokens) + len(draft)
        cache = self._caches.get(request.sequence)
        if length - (cache.first if cache else 0) > self._runner.limits.context:
            return None
        if not cache and len(self._caches) == self._runner.limits.slots:
            return None
        return length - (cache.usable(request.tokens, draft) if cache else 0)

    def skip_to(self, request: DraftRequest, first: int) -> None:
        """Takes the text to begin at its token `first`."""
        cache = self._cache(request)
        cache.first, cache.committed, cache.guesses = first, first, []

    def guess(self, unfinished: Sequence[tuple[DraftRequest, Draft]]) -> list[Guess | None]:
        """The token after each draft, in one pass."""
        feeds = {
            ask.sequence: self._feed(ask, draft)
            for ask, draft in unfinished
            if self.backlog(ask, draft)
        }
        logits = dict(zip(feeds, self._runner.forward(list(feeds.values())), strict=True))
        return [
            ask.rule.guess(rows, self._token_ids, len(ask.tokens), len(ask.tokens) + len(draft))
            if (rows := logits.get(ask.sequence))
            else None  # another sequence took the last slot
            for ask, draft in unfinished
        ]

    def release(self, sequence: Hashable) -> None:
        if cache := self._caches.pop(sequence, None):
            self._runner.release(cache.slot)

    def _cache(self, request: DraftRequest) -> _Cache:
        if request.sequence not in self._caches:
            self._caches[request.sequence] = _Cache(self._runner.open())
        return self._caches[request.sequence]

    def _feed(self, request: DraftRequest, draft: Draft) -> Feed:
        cache = self._cache(request)
        start = cache.usable(request.tokens, draft)
        cache.committed, cache.guesses = len(request.tokens), [guess.token for guess in draft]
        tokens = [*request.tokens[start:], *cache.guesses[max(0, start - cache.committed) :]]
        # A padded target may pick an id that the draft lacks. Any stand-in only costs guesses.
        vocabulary = self._runner.limits.vocabulary
        return Feed(
            cache.slot,
            start - cache.first,
            [token if token < vocabulary else 0 for token in tokens],
        )
