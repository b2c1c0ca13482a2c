"""An answer as a row of blocks, as the Responses and the Messages APIs both stream it."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from intel_spec.runtime.answer import Delta
from intel_spec.text.tools.calls import CallPiece

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """One stretch of an answer: its thinking, its text or a call."""

    index: int
    kind: Kind
    name: str = ""  # of a call
    text: str = ""  # or a call's arguments
    is_whole: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])

    @property
    def is_broken_call(self) -> bool:
        return self.kind == "call" and not self.is_whole


Change = tuple[Literal["open", "add", "close"], Block, str]


class Blocks:
    """The blocks of one answer, which grow as its deltas arrive."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None

    def add(self, delta: Delta) -> Iterator[Change]:
        """A token may end a call, say something, and begin the next call."""
        pieces = delta.call_pieces
        first = next((n for n, each in enumerate(pieces) if each.name is not None), len(pieces))
        for piece in pieces[:first]:
            yield from self._add_piece(piece)
        yield from self._add_text("reasoning", delta.reasoning)
        yield from self._add_text("text", delta.text)
        for piece in pieces[first:]:
            yield from self._add_piece(piece)
        if delta.finish_reason:
            yield from self._close(is_cut=delta.finish_reason == "length")

    def _add_text(self, kind: Kind, text: str) -> Iterator[Change]:
        if text and not (self._open and self._open.kind == kind):
            yield from self._begin(kind)
        yield from self._extend(text)

    def _add_piece(self, piece: CallPiece) -> Iterator[Change]:
        if piece.name is not None:
            yield from self._begin("call", name=piece.name, id=piece.id)
        if self._open and self._open.kind == "call":
            yield from self._extend(piece.arguments)
            if piece.is_last:
                self._open.is_whole = True
                yield from self._close()

    def _begin(self, kind: Kind, **call: Any) -> Iterator[Change]:
        yield from self._close()
        self._open = Block(len(self.all), kind, **call)
        self.all.append(self._open)
        yield "open", self._open, ""

    def _extend(self, text: str) -> Iterator[Change]:
        if text and self._open:
            self._open.text += text
            yield "add", self._open, text

    def _close(self, is_cut: bool = False) -> Iterator[Change]:
        if block := self._open:
            block.is_whole |= block.kind != "call" and not is_cut
            self._open = None
            yield "close", block, ""
