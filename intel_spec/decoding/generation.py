"""One sequence: what was asked for, and how far it has come."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from intel_spec.decoding.drafter import Draft, DraftRequest, Guide
from intel_spec.decoding.leases import Lease
from intel_spec.decoding.lookahead import Lookahead
from intel_spec.decoding.runner import (
    Feed,
    Floats,
    HostLogits,
    Limits,
    Logits,
    NotFiniteError,
    is_finite,
)
from intel_spec.decoding.scopes import Scope
from intel_spec.decoding.stats import Stats
from intel_spec.decoding.verification import FREE_ORIGINS, Greedy, Origin, Rule, parent_of

logger = logging.getLogger(__name__)

FinishReason = Literal["stop", "length", "cancelled", "error"]

# From the tokens so far and the next token's logits to its scores. It is called once for each new
# token, in order, and so never for a rejected guess.
Processor = Callable[[Sequence[int], Floats], Floats]
# Called after each new token, with the tokens so far.
StopRule = Callable[[Sequence[int]], FinishReason | None]
# Called with each token of the prompt after the first, in order, and the logits before it.
Scorer = Callable[[int, Floats], object]

_SCORED_ROWS = 64  # in one pass, so that the logits' memory does not grow with the prompt


@dataclass(frozen=True)
class Task:
    """A task is all that the loop knows of a request."""

    prompt: Sequence[int]
    max_new_tokens: int
    eos_token_ids: frozenset[int] = frozenset()
    rule: Rule = field(default_factory=Greedy)
    lookahead: Lookahead | None = None  # None is plain decoding
    processor: Processor | None = None
    prediction: Sequence[int] = ()
    stop: StopRule | None = None
    scope: Scope | None = None
    guide: Guide | None = None
    steered: bool = False  # the loop only runs its passes, and the caller commits each token
    scorer: Scorer | None = None
    # Makes its generation, unless the model writes one token at a time.
    begin: "Callable[[Task, Limits, str], Generation] | None" = None


@dataclass
class Round:
    """A checked draft, and how far into it the committed tokens have come."""

    draft: Draft
    logits: Logits
    start: int  # the place of the first guess in the cache
    row: int = 0  # of the logits: one more than the index of the last guess that was right


class Generation:
    """A generation is a task that is under way, with its tokens so far.

    This one writes a token at a time. Others replace `feed`, `receive` and `verify`.
    """

    def __init__(self, task: Task, limits: Limits, model_name: str) -> None:
        self.task = task
        self.tokens = list(task.prompt)
        self.origins: list[Origin | None] = []  # who guessed each new token, if anyone
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None  # what its own callbacks raised
        self.stats = Stats(prompt_tokens=len(self.tokens))
        self.lease: Lease | None = None
        self.is_reading = True  # until a pass in its present slot has reached the newest token
        self.branch_places: list[int] = []  # in the cache, of a side branch's accepted guesses
        self._max_length = min(len(self.tokens) + task.max_new_tokens, limits.context)
        self._short_context = limits.short_context or 0
        self._model_name = model_name
        self._round: Round | None = None
        self._unscored = len(self.tokens) - 1 if task.scorer else 0  # of the prompt's last tokens
        self._started = time.perf_counter()

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.stats.prompt_tokens :]

    @property
    def inputs(self) -> Sequence[int]:
        """What its cache holds, position by position. The list only grows."""
        return self.tokens

    @property
    def fresh(self) -> int:
        """How many of its last tokens must be read for their logits, even if they are cached."""
        return 1 + self._unscored

    @property
    def has_logits(self) -> bool:
        """Whether the next token can be committed without another pass."""
        return self._round is not None

    def warn_if_cut(self) -> None:
        is_short = self.stats.new_tokens < self.task.max_new_tokens
        if self.finish_reason == "length" and is_short and len(self.tokens) == self._max_length:
            logger.warning("The answer stops at the context's end, %d tokens.", len(self.tokens))

    def seat(self, lease: Lease) -> None:
        self.lease, self.is_reading = lease, True
        if not self.stats.new_tokens:
            self.stats.cached_tokens = lease.cached

    def unseat(self) -> None:
        self.lease = None

    def draft_request(self, batch: int) -> DraftRequest | None:
        """The first token never waits for a draft, and the last is always the target's own."""
        task, limit = self.task, self._max_length - len(self.tokens) - 1
        if len(self.tokens) <= self._short_context:
            limit = min(limit, self._short_context - len(self.tokens))
        if not (task.lookahead and self.lease and limit) or self.is_reading:
            return None
        return DraftRequest(
            self,
            self.tokens,
            limit,
            task.rule,
            task.lookahead,
            task.prediction,
            batch,
            task.scope,
            self.lease,
            task.guide,
        )

    def feed(self, draft: Draft, most: int | None) -> Feed:
        """The tokens that the cache lacks and the draft, or only the first `most` of a prompt."""
        assert self.lease
        slot, start = self.lease.slot, self.lease.cached
        if self._unscored:
            end = min(start + min(most or _SCORED_ROWS, _SCORED_ROWS), len(self.tokens) - 1)
            rows = max(0, end - (len(self.tokens) - self.fresh))
            return Feed(slot, start, self.tokens[start:end], rows, None, len(self.tokens))
        if most and start + most < len(self.tokens):
            return Feed(slot, start, self.tokens[start : start + most], 0, None, len(self.tokens))
        tokens = self.tokens[start:] + [guess.token for guess in draft]
        text = len(tokens) - len(draft)
        parents = [*range(-1, text - 1), *(text + parent_of(draft, n) for n in range(len(draft)))]
        is_chain = parents == list(range(-1, len(tokens) - 1))
        return Feed(
            slot, start, tokens, len(draft) + 1, None if is_chain else parents, len(self.tokens)
        )

    def receive(self, feed: Feed, draft: Draft, logits: Logits, seconds: Sequence[float]) -> None:
        """`seconds` are those of drafting and of checking."""
        assert self.lease
        self.lease.cached = feed.start + len(feed.tokens) - len(draft)
        if self._unscored and self.task.scorer:
            for row in range(feed.num_logits):
                self.task.scorer(self.tokens[-self._unscored], logits.row(row))
                self._unscored -= 1
            return
        if feed.num_logits:
            self._begin_round(draft, logits, seconds)
            self.stats.drafted_tokens += len(draft)

    def verify(self) -> None:
        """Commits the target's tokens for as long as they equal the draft's."""
        while self._round:
            self.commit(self._next_token())
            self._ask_stop()

    def logits(self) -> Floats:
        assert self._round
        return self._round.logits.row(self._round.row)

    def check_logits(self) -> None:
        assert self._round
        if not is_finite(self._round.logits, self._round.row):
            raise NotFiniteError(self._model_name)

    def decide(self, scores: Floats | None) -> int:
        """The next token, by the given scores or else by the logits."""
        assert self._round
        if scores is None or not np.isfinite(scores.max()):  # a processor may have mended them
            self.check_logits()
        draft, row = self._round.draft, self._round.row
        guess = draft[row] if row < len(draft) else None
        rows = (self._round.logits, row) if scores is None else (HostLogits(scores[None]), 0)
        return self.task.rule.decide(*rows, len(self.tokens), guess)

    def commit(self, token: int) -> None:
        assert self._round
        draft, row = self._round.draft, self._round.row
        self._count(draft[row - 1].origin if row else None)
        matches = (n for n in range(row, len(draft)) if draft[n].token == token)
        child = next((n for n in matches if parent_of(draft, n) == row - 1), None)
        self._append(token, None if child is None else draft[child].origin)
        if not self._round:
            return
        if child is not None:
            self._round.row, place = child + 1, self._round.start + child
            if self.lease and self.lease.cached == place:
                self.lease.cached += 1
            else:
                self.branch_places.append(place)
        else:
            self._round = None
            if self.task.lookahead and self.stats.decoded_tokens:
                self.task.lookahead.observe(draft, row)

    def finish(self, reason: FinishReason) -> None:
        """A stop on the last token allowed is still a stop."""
        if self.finish_reason is None or (self.finish_reason, reason) == ("length", "stop"):
            self.finish_reason = reason
        self._round = None

    def _begin_round(self, draft: Draft, logits: Logits, seconds: Sequence[float]) -> None:
        self._round, self.is_reading = Round(draft, logits, len(self.tokens)), False
        self.branch_places = []
        if self.stats.new_tokens:
            self.stats.draft_seconds += seconds[0]
            self.stats.check_seconds += seconds[1]

    def _next_token(self) -> int:
        processor = self.task.processor
        return self.decide(processor(self.tokens, self.logits()) if processor else None)

    def _append(self, token: int, origin: Origin | None) -> None:
        stats, elapsed = self.stats, time.perf_counter() - self._started
        if stats.new_tokens:
            stats.decoded_tokens += 1
            stats.decode_seconds = elapsed - stats.first_token_seconds
        else:
            stats.first_token_seconds = elapsed
        stats.new_tokens += 1
        self.tokens.append(token)
        self.origins.append(origin)
        if token in self.task.eos_token_ids:
            self.finish("stop")
        elif len(self.tokens) == self._max_length:
            self.finish("length")

    def _ask_stop(self) -> None:
        if self.task.stop and (reason := self.task.stop(self.tokens)):
            self.finish(reason)

    def _count(self, after: Origin | None) -> None:
        """A guess counts as accepted once it has saved a pass: when a token follows it."""
        self.stats.target_passes += after is None
        self.stats.accepted_tokens += after is not None
        self.stats.accepted_lookups += after in FREE_ORIGINS
