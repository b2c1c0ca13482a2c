"""Tool calls, whole and in the pieces in which they are written."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from intel_spec.text.cursor import Cursor, MalformedError

Json = dict[str, Any]

ID_LENGTH = 24


@dataclass(frozen=True)
class ToolCall:
    """This is a finished call of a tool."""

    name: str
    arguments: str  # JSON, unless the model has written something past repair
    id: str = field(default="", compare=False)  # by which a later prompt finds its turn


@dataclass(frozen=True)
class CallPiece:
    """This is the newest part of a call that is being written."""

    index: int  # among the calls that an answer has begun
    name: str | None = None  # in the first piece only
    arguments: str = ""
    is_last: bool = False  # only a call that a limit cuts off has no last piece
    id: str = field(default="", compare=False)  # beside the name


@dataclass(frozen=True)
class PastCall:
    """A call in a conversation's history."""

    id: str
    name: str
    arguments: Any  # an object, unless a client has sent something else back


class CallLog:
    """Takes down the calls that a syntax reads."""

    def __init__(self, cursor: Cursor, schemas: Mapping[str, Json], most: float) -> None:
        self.schemas = schemas  # of each offered tool's parameters
        self.is_unmarked = False  # whether the text may as well be an ordinary answer
        self.pieces: list[CallPiece] = []
        self.calls: list[ToolCall] = []
        self.last_end = 0  # in the text
        self.is_open = False  # whether a call has begun and not ended
        self.has_surplus = False  # whether one has begun beyond the `most`
        self._cursor, self._most = cursor, most
        self._first, self._parts = CallPiece(-1), list[str]()

    @property
    def is_full(self) -> bool:
        return len(self.calls) >= self._most

    @property
    def arguments(self) -> str:
        """Gives those of the latest call, as far as they are written."""
        return "".join(self._parts)

    def begin(self, name: str) -> None:
        """A stream shows the call from here on, so it must be certain that this is one."""
        if self.is_unmarked and name not in self.schemas:
            raise MalformedError
        self._first = CallPiece(self._first.index + 1, name, id=secrets.token_hex(ID_LENGTH // 2))
        self._parts, self.is_open, self.has_surplus = [], True, self.is_full
        self._note(self._first)

    def write(self, arguments: str) -> None:
        if arguments:
            self._parts.append(arguments)
            self._note(CallPiece(self._first.index, arguments=arguments))

    def end(self) -> None:
        self.write("" if self._parts else "{}")
        self._note(CallPiece(self._first.index, is_last=True))
        if not self.is_full:
            self.calls.append(ToolCall(self._first.name or "", self.arguments, self._first.id))
        self.last_end, self.is_open = self._cursor.at, False

    def _note(self, piece: CallPiece) -> None:
        if not self.is_full:
            self.pieces.append(piece)
