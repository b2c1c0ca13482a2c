"""The tokens that a slot holds, and the positions that they have."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from intel_spec.decoding.embedded import Embedded
from intel_spec.decoding.runner import Feed, Floats

Position = tuple[int, int, int]  # in time, height and width, which in text are equal


@dataclass
class SlotText:
    """The tokens of one slot, with their positions and any tapped states."""

    tokens: list[int] = field(default_factory=list)
    # An image may take fewer positions than tokens. This is the position that follows each token.
    _next: list[int] = field(default_factory=list)
    states: list[Floats] = field(default_factory=list)  # if a drafting head taps the model
    is_long: bool | None = False  # for LongRoPE; None if reading it again was interrupted

    def start(self, length: int) -> "SlotText":
        tokens, following = self.tokens[:length], self._next[:length]
        return SlotText(tokens, following, self.states[:length], self.is_long)

    def write(self, feed: Feed) -> list[Position]:
        """Returns the position of each of its tokens."""
        del self.tokens[feed.start :], self._next[feed.start :], self.states[feed.start :]
        positions, parents = [], feed.parents or range(-1, len(feed.tokens) - 1)
        for token, parent in zip(feed.tokens, parents, strict=True):
            at = self._next[feed.start + parent] if feed.start + parent >= 0 else 0
            if isinstance(token, Embedded):
                time, height, width = token.offsets
                positions.append((at + time, at + height, at + width))
                self._next.append(at + token.advance)
            else:
                positions.append((at, at, at))
                self._next.append(at + 1)
        self.tokens += feed.tokens
        return positions

    def move(self, start: int, places: Sequence[int]) -> None:
        for each in self.tokens, self._next:
            each[start:] = [each[place] for place in places]
        self.states[start:] = [self.states[place] for place in places if self.states]
