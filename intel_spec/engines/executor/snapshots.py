"""The places from which a sequence that forgets can go on, and which of them are worth keeping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from intel_spec.decoding.runner import Floats, Slot

MOST_SNAPSHOTS = 16
_NEAR = 64  # tokens before a turn's end, within which a change is about as likely anywhere


@dataclass
class Snapshot:
    """A sequence's recurrent state and windows after some of its tokens."""

    position: int
    state: Floats  # after that many tokens
    windows: list[Slot]  # one in each table
    is_within_turn: bool = False


def room_within_turns(most: int) -> int:
    """Gives how many of a sequence's snapshots may lie within turns."""
    return most // 3


def surplus(snapshots: Sequence[Snapshot], most: int) -> int | None:
    """Gives the index of one that must go, if there are too many."""
    within = [n for n, each in enumerate(snapshots) if each.is_within_turn]
    if len(within) > room_within_turns(most):
        return min(within[:-1] or within, key=lambda n: _saving(snapshots, n))
    if len(snapshots) <= most:
        return None
    # The first end is kept longest, since it closes a system prompt that others begin with too.
    ends = [n for n, each in enumerate(snapshots) if not each.is_within_turn]
    return ends[1] if len(ends) > 2 else ends[0]


def _saving(snapshots: Sequence[Snapshot], index: int) -> float:
    """Gives the tokens that it saves, times the chance that a text changes before the next one.

    That chance falls with the distance from the turn's end, so those that stay are densest there.
    """
    position, later = snapshots[index].position, snapshots[index + 1 :] or snapshots[index:]
    end = next((each for each in later if not each.is_within_turn), later[-1]).position + _NEAR
    saved = position - (snapshots[index - 1].position if index else 0)
    return saved * math.log((end - position) / (end - later[0].position))
