"""Guesses from a smaller model that shares the target's tokenizer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.runner import Feed, Ids, Runner, Slot


@dataclass
class _Cache:
    """What a slot holds: committed tokens, then guesses that may since have been rejected."""

    slot: Slot
    committed: int = 0
    guesses: list[int] = field(default_factory=list)

    def catch_up(self, tokens: Sequence[int]) -> int:
        """Keeps the guesses that came true, and returns where feeding must start."""
        start = self.committed
        for guess in self.guesses:
            if start == len(tokens) - 1 or tokens[start] != guess:
                break
            start += 1
        self.committed, self.guesses = len(tokens), []
        return start


class ModelDrafter:
    def __init__(self, runner: Runner, token_ids: Ids) -> None:
        """`token_ids` gives the target's id for each leading column of the runner's logits."""
        self._runner = runner
        self._token_ids = token_ids
        self._caches: dict[Hashable, _Cache] = {}

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        drafts: list[Draft] = [[] for _ in requests]
        going = list(zip(requests, drafts, strict=True))
        while going := [pair for pair in going if self._continues(*pair)]:
            logits = self._runner.forward([self._feed(*pair) for pair in going])
            guessed = []
            for (request, draft), rows in zip(going, logits, strict=True):
                start = len(request.tokens)
                if guess := request.rule.guess(rows, self._token_ids, start, start + len(draft)):
                    draft.append(guess)
                    guessed.append((request, draft))
            going = guessed
        return drafts

    def release(self, sequence: Hashable) -> None:
        if cache := self._caches.pop(sequence, None):
            self._runner.release(cache.slot)

    def _continues(self, request: DraftRequest, draft: Draft) -> bool:
        fits = len(request.tokens) + len(draft) <= self._runner.limits.context
        return fits and request.wants_more(draft)

    def _feed(self, request: DraftRequest, draft: Draft) -> Feed:
        if request.sequence not in self._caches:
            self._caches[request.sequence] = _Cache(self._runner.open())
        cache = self._caches[request.sequence]
        if draft:
            start, tokens = cache.committed + len(cache.guesses), [draft[-1].token]
            cache.guesses += tokens
        else:
            start = cache.catch_up(request.tokens)
            tokens = list(request.tokens[start:])
        # A padded target may pick an id that the draft lacks. Any stand-in only costs guesses.
        vocabulary = self._runner.limits.vocabulary
        return Feed(cache.slot, start, [token if token < vocabulary else 0 for token in tokens])
