"""Where each state lies, on which the program and the cache must agree."""

from typing import assert_never

from intel_spec.kernels.executor import CacheShape
from intel_spec.models.layers.description import Description
from intel_spec.models.layers.states import Paged, Recurrent


class Layout:
    """The places of a model's states. Those of its first blocks are the start of the whole's."""

    def __init__(self, description: Description, forgets: bool = True) -> None:
        """`forgets` says whether windows free their old pages."""
        self.windows = [0]  # for each table of pages
        self.shapes: list[CacheShape] = []
        self.caches: dict[int, int] = {}  # by block: which of those shapes is its own
        self.offsets: dict[Recurrent, dict[str, int]] = {}
        self.state_floats = self.replay_floats = 0
        for number, block in enumerate(description.blocks):
            for state in block.states():
                match state:
                    case Paged():
                        self._add_pages(number, state, state.window if forgets else 0)
                    case Recurrent():
                        self.offsets[state] = {
                            "state": self.state_floats,
                            "replay": self.replay_floats,
                        }
                        self.state_floats += state.floats
                        self.replay_floats += state.floats_to_replay
                    case _:
                        assert_never(state)

    def _add_pages(self, number: int, state: Paged, window: int) -> None:
        if window not in self.windows:
            self.windows.append(window)
        self.caches.setdefault(number, len(self.shapes))  # an indexer's comes next
        self.shapes.append(CacheShape(state.heads, state.size, self.windows.index(window)))
