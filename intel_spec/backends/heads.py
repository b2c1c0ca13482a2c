"""What the runners of drafting heads share, on the executor and on OpenVINO."""

import abc
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from intel_spec.backends.paged.runner import PASS_TOKENS
from intel_spec.decoding.head_runner import Outcome, Rows, Stage
from intel_spec.decoding.runner import Counters, EncoderInput, Feed, Limits, Logits, Slot
from intel_spec.models.heads.description import Head


class HeadBase(abc.ABC):
    def __init__(self, head: Head, limits: Limits) -> None:
        self.head, self.limits, self.counters = head, replace(limits, forks=True), Counters()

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
        size = PASS_TOKENS
        while len(part.tokens) > size and (states := part.states) is not None:
            self._run(
                stage, [replace(part, tokens=part.tokens[:size], states=states[:size], scored=0)]
            )
            later = part.place + size, part.position + size, part.tokens[size:], states[size:]
            part = Rows(part.slot, *later, part.scored)
        return part
