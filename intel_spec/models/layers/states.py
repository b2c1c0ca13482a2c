"""What a mixer remembers of a text. The kind of its state is the whole rule of rollback."""

from dataclasses import dataclass

_STRIP_COLUMNS = 32  # a head's matrix is kept in whole strips, as in csrc/arithmetic/layout.hpp


@dataclass(frozen=True)
class Paged:
    """Holds keys and values for each token, and so rolls back by position."""

    heads: int
    size: int  # of a key, and of a value
    window: int  # the tokens that are still needed; 0 for all


@dataclass(frozen=True)
class Recurrent:
    """Folds a text into a fixed size. It stays at the last commit, and replays accepted tokens."""

    name: str  # tells it from the other layers'
    floats: int
    floats_to_replay: int  # of each token


State = Paged | Recurrent


def matrix_state(name: str, heads: int, key_size: int, value_size: int) -> Recurrent:
    """A token is replayed from each head's key, its value, its fading and its strength."""
    columns = -(-value_size // _STRIP_COLUMNS) * _STRIP_COLUMNS
    return Recurrent(name, heads * key_size * columns, heads * (key_size + columns + 2))
