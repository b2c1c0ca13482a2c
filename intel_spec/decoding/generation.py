"""One sequence: what was asked for, and how far it has come."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.lookahead import Lookahead
from intel_spec.decoding.runner import Feed, Floats, HostLogits, Logits, Slot
from intel_spec.decoding.stats import Stats
from intel_spec.decoding.verification import Greedy, Rule

FinishReason = Literal["stop", "length", "cancelled"]

# From the tokens so far and the next token's logits to its scores. It is called once for each new
# token, in order, and so never for a rejected guess.
Processor = Callable[[Sequence[int], Floats], Floats]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    eos_token_ids: frozenset[int] = frozenset()
    rule: Rule = field(default_factory=Greedy)
    lookahead: Lookahead | None = None  # None is plain decoding
    processor: Processor | None = None
    prediction: Sequence[int] = ()


class Generation:
    def __init__(self, request: Request, context: int) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.finish_reason: FinishReason | None = None
        self.stats = Stats(prompt_tokens=len(self.tokens))
        self._max_length = min(len(self.tokens) + request.max_new_tokens, context)
        self._cached = 0  # after the first pass, every token but the newest
        self._started = time.perf_counter()

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.stats.prompt_tokens :]

    def draft_request(self, batch: int) -> DraftRequest | None:
        """The first token never waits for a draft, and the last is always the target's own."""
        request, limit = self.request, self._max_length - len(self.tokens) - 1
        if not (request.lookahead and self._cached and limit):
            return None
        rule, lookahead = request.rule, request.lookahead
        return DraftRequest(self, self.tokens, limit, rule, lookahead, request.prediction, batch)

    def feed(self, slot: Slot, draft: Draft) -> Feed:
        tokens = self.tokens[self._cached :] + [guess.token for guess in draft]
        return Feed(slot, self._cached, tokens, num_logits=len(draft) + 1)

    def verify(self, draft: Draft, logits: Logits) -> list[int]:
        """Commits the target's tokens for as long as they equal the draft's, and returns them."""
        start = len(self.tokens)
        for row, guess in enumerate([*draft, None]):
            scores, scores_row = self._scores(logits, row)
            token = self.request.rule.decide(scores, scores_row, len(self.tokens), guess)
            self._commit(token)
            if self.finish_reason or guess is None or token != guess.token:
                break
        self._cached = len(self.tokens) - 1
        return self.tokens[start:]

    def record(self, draft: Draft, new: int, draft_seconds: float, check_seconds: float) -> None:
        stats, elapsed = self.stats, time.perf_counter() - self._started
        if stats.target_passes:
            stats.decoded_tokens += new
            stats.decode_seconds = elapsed - stats.first_token_seconds
            stats.draft_seconds += draft_seconds
            stats.check_seconds += check_seconds
        else:
            stats.first_token_seconds = elapsed
        stats.target_passes += 1
        stats.new_tokens += new
        stats.drafted_tokens += len(draft)
        stats.accepted_lookups += sum(guess.source == "lookup" for guess in draft[: new - 1])
        stats.accepted_tokens += new - 1

    def _scores(self, logits: Logits, row: int) -> tuple[Logits, int]:
        if self.request.processor is None:
            return logits, row
        return HostLogits(self.request.processor(self.tokens, logits.row(row))[None]), 0

    def _commit(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.request.eos_token_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) == self._max_length:
            self.finish_reason = "length"
