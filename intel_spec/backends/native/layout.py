"""Where each mixer keeps what it remembers, on which the program and the cache must agree."""

from intel_spec.kernels.executor import CacheShape
from intel_spec.models.description import Attention, Convolution, DeltaNet, Description

_STRIP_COLUMNS = 32  # as in csrc/arithmetic/layout.hpp


class Layout:
    """That of a model's first blocks is the start of the whole model's."""

    def __init__(self, description: Description, forgets: bool = True) -> None:
        self._forgets = forgets  # whether windows free their old pages
        self.windows = [0]  # for each table of pages
        self.shapes: list[CacheShape] = []
        self.caches: dict[int, int] = {}  # by block: which of those shapes it attends to
        self.offsets: dict[Convolution | DeltaNet, dict[str, int]] = {}
        self.state_floats = self.note_floats = 0
        for number, block in enumerate(description.blocks):
            if isinstance(mixer := block.mixer, Attention):
                self._add_attention(number, mixer)
                continue
            channels = mixer.convolution.channels
            self._add(mixer.convolution, (mixer.convolution.taps - 1) * channels, channels)
            if isinstance(mixer, DeltaNet):
                columns = -(-mixer.value_size // _STRIP_COLUMNS) * _STRIP_COLUMNS
                size = mixer.key_size
                self._add(mixer, mixer.heads * size * columns, mixer.heads * (size + columns + 2))

    def _add_attention(self, number: int, mixer: Attention) -> None:
        if mixer.source is not None:
            self.caches[number] = self.caches[mixer.source]
            return
        if (window := mixer.window * self._forgets) not in self.windows:
            self.windows.append(window)
        self.caches[number] = len(self.shapes)
        self.shapes.append(CacheShape(mixer.kv_heads, mixer.head_size, self.windows.index(window)))

    def _add(self, part: Convolution | DeltaNet, state_floats: int, note_floats: int) -> None:
        self.offsets[part] = {"state": self.state_floats, "note": self.note_floats}
        self.state_floats += state_floats
        self.note_floats += note_floats
