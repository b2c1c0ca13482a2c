"""A hybrid in a paged graph, whose recurrent layers read and write their states in tables.

A pass starts from one state and leaves another after each guess. So a rollback is the choice of an
earlier state, and copies nothing.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import openvino as ov

from intel_spec.decoding.runner import EncoderInput, Feed, Floats, Limits, Logits, Slot
from intel_spec.engines.openvino.paged.caches import PagedCache
from intel_spec.engines.openvino.paged.runner import GraphRunner

_MOST_STATES = 16  # that one pass leaves. A wider one leaves them further apart
_MOST_SNAPSHOTS = 4
_WORTH_A_PASS = 16  # tokens of a prompt, which then leave no state but their last


@dataclass
class _History:
    """The states that a sequence can go on from. Each is a slot of one page in the tables."""

    states: dict[int, Slot] = field(default_factory=dict)  # by the tokens that they have taken in
    snapshots: list[int] = field(default_factory=list)  # the positions that outlast a commit


class RecurrentRunner(GraphRunner):
    """A compiled graph with paged attention and tables of recurrent states."""

    def __init__(
        self, compiled: ov.CompiledModel, limits: Limits, cache: PagedCache, tables: PagedCache
    ) -> None:
        most_bytes = (1 + _MOST_STATES + _MOST_SNAPSHOTS) * tables.token_bytes
        slot_tokens = -(-most_bytes // cache.token_bytes)
        super().__init__(compiled, replace(limits, resumes=True, slot_tokens=slot_tokens), cache)
        tables.bind(compiled, self._request)
        self.tables = tables.pages
        self._zeros = self._new_state()  # as the tables begin
        self._histories: dict[Slot, _History] = {}
        self._written: dict[Slot, dict[int, Slot]] = {}  # by the present pass
        self._turn_ends: Collection[int] = ()

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        self._histories[slot := super().open()] = _History()
        return slot

    def fork(self, slot: Slot, length: int) -> Slot:
        parent, child = self._histories[slot], super().fork(slot, length)
        states = {at: self.tables.fork(s, 1) for at, s in parent.states.items() if at <= length}
        self._histories[child] = _History(states, [at for at in parent.snapshots if at <= length])
        return child

    def release(self, slot: Slot) -> None:
        self._go_back(slot, 0)
        del self._histories[slot]
        super().release(slot)

    def resumable(self, slot: Slot, length: int) -> int:
        return max((at for at in self._histories[slot].states if at <= length), default=0)

    def remember_after(self, tokens: Collection[int]) -> None:
        self._turn_ends = tokens

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        return super().forward([self._read_prompt(feed) for feed in feeds])

    def _read_prompt(self, feed: Feed) -> Feed:
        """Leaves snapshots after its last turn and before its logits, and returns the rest."""
        unscored = len(feed.tokens) - feed.num_logits
        if unscored < _WORTH_A_PASS:
            return feed
        ends = [n + 1 for n, token in enumerate(feed.tokens[:unscored]) if token in self._turn_ends]
        done = 0
        for cut in sorted({*ends[-1:], unscored} - {len(feed.tokens)}):
            super().forward([feed.piece(done, cut)])
            snapshots, done = self._histories[feed.slot].snapshots, cut
            snapshots.append(feed.start + cut)
            # The first may close a system prompt, with which other texts begin too.
            del snapshots[1 : 1 - _MOST_SNAPSHOTS]
        return feed.piece(done, len(feed.tokens))

    def _go_back(self, slot: Slot, length: int) -> int:
        history = self._histories[slot]
        history.snapshots = [at for at in history.snapshots if at <= length]
        self._forget(history, [at for at in history.states if at > length])
        return self.resumable(slot, length)

    def _run(self, pieces: Sequence[Feed]) -> list[Floats]:
        """An interrupted pass leaves no state that counts."""
        try:
            results = super()._run(pieces)
            for piece in pieces:
                history, end = self._histories[piece.slot], piece.start + len(piece.tokens)
                history.states |= self._written.pop(piece.slot)
                settled = end - piece.num_logits if piece.committed is None else piece.committed
                least = self.resumable(piece.slot, settled)
                self._forget(
                    history, {at for at in history.states if at < least} - {*history.snapshots}
                )
        finally:
            while self._written:
                for state in self._written.popitem()[1].values():
                    self.tables.release(state)
        return results

    def _describe(self, pieces: Sequence[Feed]) -> dict[str, Any]:
        pages, intervals = [], []
        for piece in pieces:
            count, end = len(piece.tokens), piece.start + len(piece.tokens)
            intervals.append(-(-count // _MOST_STATES) if piece.num_logits else count)
            written = self._written[piece.slot] = {}
            for at in *range(piece.start, end, intervals[-1])[1:], end:
                written[at] = self._new_state()
            read = self._histories[piece.slot].states[piece.start] if piece.start else self._zeros
            pages.append([self.tables[state][0] for state in (read, *written.values())])
        return super()._describe(pieces) | {
            "la.block_indices": [*itertools.chain(*pages)],
            "la.block_indices_begins": [0, *itertools.accumulate(map(len, pages))],
            "la.cache_interval": intervals,
            "la.past_lens": intervals,  # so that each piece starts an interval
        }

    def _new_state(self) -> Slot:
        self.tables.prepare_write(state := self.tables.open(), 0, 1)
        return state

    def _forget(self, history: _History, positions: Collection[int]) -> None:
        for at in positions:
            self.tables.release(history.states.pop(at))
