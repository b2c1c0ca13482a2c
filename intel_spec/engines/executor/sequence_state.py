"""What a sequence holds of the layers that forget: their windows' pages and recurrent states.

Neither can go back far. So a sequence keeps what it needs to replay the tokens that are not yet
committed, and snapshots: at the ends of its latest turns, and a few within long ones.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from intel_spec.decoding.runner import SLOT_SLACK, Feed, Floats, Slot
from intel_spec.engines.base.paged.pages import PageTable
from intel_spec.engines.executor.program.layout import Layout
from intel_spec.engines.executor.snapshots import Snapshot, room_within_turns, surplus
from intel_spec.kernels.executor import History

_MOST_REPLAYED = 64
_WORTH_A_SNAPSHOT = 16  # tokens of a prompt that end in no turn
_WITHIN_A_TURN = 128  # the least tokens between snapshots there


@dataclass
class Policy:
    """What all sequences of a model share."""

    layout: Layout
    tables: Sequence[PageTable]  # one for each window
    most_snapshots: int
    turn_ends: Container[int] = ()
    spare_replays: list[Floats] = field(default_factory=list)  # fresh memory would cost page faults

    def new_replay(self) -> Floats:
        spare = self.spare_replays
        return spare.pop() if spare else np.empty(self.layout.replay_floats, np.float32)


class SequenceState:
    """One sequence's state at its last commit, with what it needs to go on or back."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._is_recurrent = policy, bool(policy.layout.replay_floats)
        self._now = self._beginning()
        self._length = 0  # of the text that it has read, which a fork's own may exceed
        self._replays: list[Floats] = []  # of the tokens from its position on
        self.snapshots: list[Snapshot] = []  # whose states never change, and may be shared
        self._unscored = 0  # tokens in a row that have wanted no logits
        self._is_torn = False  # by a pass that was interrupted

    @property
    def windows(self) -> list[Slot]:
        return self._now.windows

    def resumable(self, length: int) -> int:
        if self._can_go_on(length):
            return length
        return max((each.position for each in self.snapshots if each.position <= length), default=0)

    def fork(self, length: int) -> "SequenceState":
        child = SequenceState(self._policy)
        kept = [each for each in self.snapshots if each.position <= length]
        child.snapshots = [self._share(each, each.position, each.state) for each in kept]
        if self._can_go_on(length):
            child._replace(self._share(self._now, length, self._now.state.copy()))
            child._now.position, child._length = min(self._now.position, length), length
            child._replays = [each.copy() for each in self._replays[: length - child._now.position]]
        else:
            child.go_back(child.resumable(length), is_lost=True)
        return child

    def release(self) -> None:
        for snapshot in self._now, *self.snapshots:
            self._release(snapshot)
        self._drop_replays(0)

    def go_back(self, length: int, is_lost: bool = False) -> None:
        """The length must be resumable."""
        while self.snapshots and self.snapshots[-1].position > length:
            self._release(self.snapshots.pop())
        if is_lost or not self._can_go_on(length):
            last = self.snapshots[-1] if self.snapshots else None
            self._replace(
                self._share(last, length, last.state.copy()) if last else self._beginning()
            )
        self._now.position, self._length = min(self._now.position, length), length
        self._drop_replays(length - self._now.position)

    def resume_at(self, snapshot: Snapshot, shared: int) -> None:
        """Takes over a snapshot of a text whose first `shared` tokens, and no more, are its own."""
        self.go_back(shared)
        self.snapshots.append(snapshot)
        self.go_back(snapshot.position, is_lost=True)

    def move(self, start: int, places: Sequence[int]) -> None:
        if self._is_recurrent:
            replays, first = self._replays, self._now.position
            for new, old in enumerate(places, start):
                replays[new - first], replays[old - first] = (
                    replays[old - first],
                    replays[new - first],
                )

    def begin(self, piece: Feed, text: Sequence[int], commits: bool) -> "Step":
        """Plans a pass over the piece, with which the text ends."""
        end, first = piece.start + len(piece.tokens), self._now.position
        for table, slot in zip(self._policy.tables, self.windows, strict=True):
            table.prepare_write(slot, piece.start, end)
        settled = max(first, _settled(piece)) if commits else first
        marks = self._marks(piece, text, settled) if commits else []
        within = settled if commits and self._is_due(piece, marks, settled) else None
        states = {
            at: self._now.state.copy() if at == first else np.empty_like(self._now.state)
            for at in (marks if within is None else [*marks, within])
        }
        history = None
        if self._is_recurrent:
            kept = range(max(settled, piece.start), end)
            replays = [
                *self._replays,
                *[None] * (len(piece.tokens) - len(kept)),
                *(self._policy.new_replay() for _ in kept),
            ]
            places = states | {settled: self._now.state}
            history = History(
                self._now.state, replays, [places.get(at) for at in range(first + 1, end + 1)]
            )
        self._is_torn, self._length = True, end
        return Step(settled, states, within, history)

    def end(self, step: "Step") -> None:
        now = self._now
        if step.history:
            replays, done = step.history.replays, step.settled - now.position
            self._replays = [each for each in replays[done:] if each is not None]
            self._policy.spare_replays += (each for each in replays[:done] if each is not None)
        for position, state in step.states.items():
            if position == step.settled:
                state[:] = now.state
            self.snapshots.append(snapshot := self._share(now, position, state, reach=0))
            snapshot.is_within_turn = position == step.within_turn
        while (index := surplus(self.snapshots, self._policy.most_snapshots)) is not None:
            self._release(self.snapshots.pop(index))
        now.position, self._is_torn = step.settled, False
        self._forget(now, SLOT_SLACK)

    def _marks(self, piece: Feed, text: Sequence[int], settled: int) -> list[int]:
        """Gives the positions that get a snapshot in this pass."""
        first, ends = self._now.position, self._policy.turn_ends
        latest = self.snapshots[-1].position if self.snapshots else 0
        marks = [at + 1 for at in range(max(first, latest), settled) if text[at] in ends]
        unscored = self._unscored + len(piece.tokens) - piece.num_logits
        self._unscored = 0 if piece.num_logits else unscored
        scored = len(text) - piece.num_logits  # where the same prompt would go on from
        ended = (each.position for each in self.snapshots if not each.is_within_turn)
        is_far = min(unscored, scored - max([0, *ended, *marks])) >= _WORTH_A_SNAPSHOT
        if piece.num_logits and is_far and first <= scored <= settled:
            marks.append(scored)
        most = self._policy.most_snapshots
        return marks if len(marks) <= most else marks[:most][:1] + marks[len(marks) - most + 1 :]

    def _is_due(self, piece: Feed, marks: Sequence[int], settled: int) -> bool:
        """Whether a pass that ends in the middle of a long turn leaves a snapshot there."""
        latest = max([0, *marks, *(each.position for each in self.snapshots)])
        has_room = room_within_turns(self._policy.most_snapshots) > 0
        return has_room and not piece.num_logits and settled - latest >= _WITHIN_A_TURN

    def _can_go_on(self, length: int) -> bool:
        least = self._now.position if self._is_recurrent else 0
        if self._is_torn or not least <= length <= self._length:
            return False
        return all(
            table.holds_from(slot, length - size + 1)
            for table, slot, size in self._windows(self._now)
        )

    def _beginning(self) -> Snapshot:
        state = np.zeros(self._policy.layout.state_floats, np.float32)
        return Snapshot(0, state, [table.open() for table in self._policy.tables])

    def _share(
        self, snapshot: Snapshot, length: int, state: Floats, reach: int | None = None
    ) -> Snapshot:
        windows = [table.fork(slot, length) for table, slot, _ in self._windows(snapshot)]
        shared = Snapshot(length, state, windows, snapshot.is_within_turn)
        if reach is not None:
            self._forget(shared, reach)
        return shared

    def _forget(self, snapshot: Snapshot, reach: int) -> None:
        """Keeps the pages that a rollback by `reach` tokens would need."""
        for table, slot, size in self._windows(snapshot):
            table.forget_before(slot, snapshot.position - reach - size + 1)

    def _replace(self, snapshot: Snapshot) -> None:
        self._drop_replays(0)
        old, self._now, self._is_torn = self._now, snapshot, False
        self._release(old)

    def _release(self, snapshot: Snapshot) -> None:
        for table, slot, _ in self._windows(snapshot):
            table.release(slot)

    def _drop_replays(self, kept: int) -> None:
        self._replays, dropped = self._replays[:kept], self._replays[kept:]
        if not self._is_torn:  # or they may be among the spare ones already
            self._policy.spare_replays += dropped
        del self._policy.spare_replays[_MOST_REPLAYED:]

    def _windows(self, snapshot: Snapshot) -> Iterator[tuple[PageTable, Slot, int]]:
        policy = self._policy
        return zip(policy.tables, snapshot.windows, policy.layout.windows[1:], strict=True)


@dataclass(frozen=True)
class Step:
    """What a pass will do to one sequence's state."""

    settled: int  # the position that its state moves to
    states: dict[int, Floats]  # of new snapshots, by position
    within_turn: int | None  # the position of the one that ends no turn
    history: History | None


def _settled(piece: Feed) -> int:
    end = piece.start + len(piece.tokens)
    committed = end - piece.num_logits if piece.committed is None else piece.committed
    branches = (parent + 1 for n, parent in enumerate(piece.parents or ()) if parent != n - 1)
    trunk = min(branches, default=len(piece.tokens))
    return min(max(committed, end - _MOST_REPLAYED), piece.start + trunk)
