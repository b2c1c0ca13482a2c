"""What the runners of drafting heads share, on the executor, on OpenVINO and in torch."""

import abc
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.head_runner import Outcome, Rows, Stage
from intel_spec.decoding.runner import Counters, EncoderInput, Feed, Ids, Limits, Logits, Slot
from intel_spec.engines.base.paged.runner import PASS_TOKENS
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.attention import Attention


class HeadBase(abc.ABC):
    """A drafting head as a runner. An engine supplies its slots and its stages."""

    def __init__(self, head: DraftHead, limits: Limits, most_rows: int = PASS_TOKENS) -> None:
        self._most_rows = most_rows  # in one pass
        self.head, self.limits, self.counters = head, limits, Counters()

    @abc.abstractmethod
    def open(self, encoder_input: EncoderInput | None = None) -> Slot: ...

    @abc.abstractmethod
    def release(self, slot: Slot) -> None: ...

    @abc.abstractmethod
    def _run(self, stage: Stage, parts: Sequence[Rows]) -> list[Outcome]: ...

    def limit_cache(self, tokens: int) -> None:
        self.limits = replace(self.limits, cache_tokens=tokens)

    def run(self, stage: Stage, parts: Sequence[Rows]) -> list[Outcome]:
        return self._run(stage, [self._shorten(stage, part) for part in parts]) if parts else []

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        """Rehearses a first guess on blank states, which is how its cost is probed."""
        head, is_chain = self.head, self.head.manner == "chain"
        reads, steps = [], []
        for feed in feeds:
            blank, end = (
                np.zeros((len(feed.tokens), head.state_width), np.float32),
                feed.start + len(feed.tokens),
            )
            reads.append(Rows(feed.slot, feed.start, feed.start, feed.tokens, blank, int(is_chain)))
            state = blank[:1, : head.carried_width] if head.joint else None
            steps.append(Rows(feed.slot, end, end, [0, *head.masks], state, head.block_guesses))
        outcomes = self.run("read", reads)
        return [each.logits for each in (outcomes if is_chain else self.run("step", steps))]

    def warm_up(self) -> None:
        slot = self.open()
        self.forward([Feed(slot, 0, [0] * PASS_TOKENS)])
        self.release(slot)

    def _shorten(self, stage: Stage, part: Rows) -> Rows:
        """Reads all but the end of a long part, in passes of a bounded size."""
        while len(part.tokens) > self._most_rows and part.states is not None:
            first, part = _split(part, self._most_rows)
            self._run(stage, [first])
        return part


def visible(mixer: Attention, cached: int, count: int, keys: Ids) -> NDArray[np.bool_]:
    """Says for each of `count` new tokens which of these places in the cache it attends to."""
    is_apart = mixer.mask == "cache"
    own = np.full((count, 1), cached - 1) if is_apart else cached + np.arange(count)[:, None]
    seen = (keys >= 0) & ((keys <= own) | ((mixer.mask == "block") & (keys < cached + count)))
    return seen & (keys > own - mixer.window) if mixer.window else seen


def _split(part: Rows, size: int) -> tuple[Rows, Rows]:
    assert part.states is not None
    first = replace(part, tokens=part.tokens[:size], states=part.states[:size], scored=0)
    later = part.place + size, part.position + size, part.tokens[size:], part.states[size:]
    return first, Rows(part.slot, *later, part.scored)
