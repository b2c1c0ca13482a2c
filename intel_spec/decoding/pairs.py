"""Decodes a PIPO model, whose every position holds a pair of tokens. Nothing is verified."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass

from intel_spec.decoding.drafter import Draft
from intel_spec.decoding.embedded import Embedded
from intel_spec.decoding.generation import Generation, Round, Task
from intel_spec.decoding.head_runner import TappedRunner
from intel_spec.decoding.leases import Lease
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import Feed, Limits, Logits, Runner, sigmoid

_SHIFT = 32


def pack(first: int, second: int) -> int:
    """A pair is one number, so that caches find equal beginnings as they do for tokens."""
    return first | second << _SHIFT


def unpack(pair: int) -> tuple[int, int]:
    return pair & ((1 << _SHIFT) - 1), pair >> _SHIFT


def pairs_of(tokens: Sequence[int], pad: int) -> list[tuple[int, int]]:
    return list(itertools.zip_longest(tokens[::2], tokens[1::2], fillvalue=pad))


@dataclass(frozen=True)
class PairsWith:
    """These are the pairs that have one of these first tokens, or one of these second ones."""

    firsts: Container[int]
    seconds: Container[int]

    def __contains__(self, pair: object) -> bool:
        first, second = unpack(pair) if isinstance(pair, int) else (None, None)
        return first in self.firsts or second in self.seconds


@dataclass(frozen=True)
class SecondWriter:
    """This runs the layer that writes second tokens, in a cache of its own.

    Each token that it reads carries the backbone's state. Its own tap is the logit of a confidence.
    """

    backbone: TappedRunner
    runner: Runner
    prefixes: PrefixCache
    pad: int

    def write(self, lease: Lease) -> tuple[Logits, float]:
        """Reads the rest of the lease's tokens. Gives the last logits, and their confidence."""
        assert isinstance(self.runner, TappedRunner)
        self.prefixes.make_room()
        [logits] = self.runner.forward(
            [Feed(lease.slot, lease.cached, lease.tokens[lease.cached :])]
        )
        end = lease.cached = len(lease.tokens)
        return logits, sigmoid(self.runner.states(lease.slot, end - 1, end).item())


class PairGeneration(Generation):
    """Each pass gives a token. A second one joins it if the model is confident enough."""

    def __init__(
        self, writer: SecondWriter, threshold: float, task: Task, limits: Limits, model_name: str
    ) -> None:
        super().__init__(task, limits, model_name)
        self._writer, self._threshold = writer, threshold
        self._pairs = [pack(*pair) for pair in pairs_of(self.tokens, writer.pad)]
        self._rows: list[int] = []  # of the writer: each position's state, with the next token
        self._writers_lease: Lease | None = None

    @property
    def inputs(self) -> Sequence[int]:
        return self._pairs

    def seat(self, lease: Lease) -> None:
        super().seat(lease)
        if not self.stats.new_tokens:
            self.stats.cached_tokens = 2 * lease.cached

    def unseat(self) -> None:
        super().unseat()
        if lease := self._writers_lease:
            self._writers_lease, self._rows = None, []
            self._writer.prefixes.finish(lease)

    def feed(self, draft: Draft, most: int | None) -> Feed:
        assert self.lease
        start, length = self.lease.cached, len(self._pairs)
        end = min(length, start + (most or length))
        return Feed(
            self.lease.slot, start, self._pairs[start:end], int(end == length), None, length
        )

    def verify(self) -> None:
        """As in its makers' server, the prompt's own pass gives only one token."""
        is_first, first, second = not self.stats.new_tokens, self._next_token(), self._writer.pad
        self.stats.target_passes += 1
        self._append(first, None)
        self._ask_stop()
        if not (is_first or self.finish_reason):
            second = self._write_second(first)
        self._pairs.append(pack(first, second))
        self._round = None

    def _write_second(self, first: int) -> int:
        logits, confidence = self._writer.write(self._extend_rows(first))
        self.stats.drafted_tokens += 1
        self._round = Round([], logits, len(self.tokens))
        self.check_logits()
        second = self._next_token() if confidence >= self._threshold else self._writer.pad
        if second != self._writer.pad:
            self.stats.accepted_tokens += 1
            self._append(second, "model")
            self._ask_stop()
        return second

    def _extend_rows(self, first: int) -> Lease:
        assert self.lease
        known = len(self._rows)
        states = self._writer.backbone.states(self.lease.slot, known, len(self._pairs))
        firsts = [*(unpack(pair)[0] for pair in self._pairs[known + 1 :]), first]
        for token, state, pair in zip(firsts, states, self._pairs[known:], strict=True):
            self._rows.append(Embedded(token, state, (pair, token)))
        if not self._writers_lease:
            self._writers_lease = self._writer.prefixes.acquire(self._rows, self.task.scope)
        return self._writers_lease
