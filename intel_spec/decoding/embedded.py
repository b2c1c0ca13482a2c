"""A token that brings its own embedding, as each piece of an image does."""

from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray


class Embedded(int):
    """This token carries an embedding. Its value, all that text shows, is the placeholder's id.

    It equals only the same piece of the same image, so no prefix is taken for another image's.
    """

    embedding: NDArray[np.float32]
    identity: Hashable
    offsets: tuple[int, int, int]  # from the text's position, in time, height and width
    advance: int  # how far the text's position moves on after it

    def __new__(
        cls,
        placeholder: int,
        embedding: NDArray[np.float32],
        identity: Hashable,
        offsets: tuple[int, int, int] = (0, 0, 0),
        advance: int = 1,
    ) -> Self:
        token = super().__new__(cls, placeholder)
        token.embedding, token.identity = embedding, identity
        token.offsets, token.advance = offsets, advance
        return token

    def __getnewargs__(self) -> tuple[object, ...]:  # type: ignore[override]
        return int(self), self.embedding, self.identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Embedded) and self.identity == other.identity

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def embeddings_of(tokens: Sequence[int]) -> list[NDArray[np.float32] | None]:
    """Gives an entry for each token, or no entries if none brings an embedding."""
    if Embedded not in map(type, tokens):
        return []
    return [each.embedding if isinstance(each, Embedded) else None for each in tokens]
