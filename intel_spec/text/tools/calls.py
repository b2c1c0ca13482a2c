"""Tool calls, whole and in the pieces in which they are written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from intel_spec.text.cursor import Cursor, MalformedError

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    """This is a finished call of a tool."""

    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class CallPiece:
    """This is the newest part of a call that is being written."""

    index: int  # among the calls that an answer has begun
    name: str | None = None  # in the first piece only
    arguments: str = ""
    is_last: bool = False  # a call that is cut off or malformed has no last piece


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
        self._cursor, self._most = cursor, most
        self._index, self._name, self._parts = -1, "", list[str]()

    def begin(self, name: str) -> None:
        if self.is_unmarked and name not in self.schemas:
            raise MalformedError
        self._index, self._name, self._parts = self._index + 1, name, []
        self._note(CallPiece(self._index, name))

    def write(self, arguments: str) -> None:
        if arguments:
            self._parts.append(arguments)
            self._note(CallPiece(self._index, arguments=arguments))

    def end(self) -> None:
        self.write("" if self._parts else "{}")
        self._note(CallPiece(self._index, is_last=True))
        if len(self.calls) < self._most:
            self.calls.append(ToolCall(self._name, "".join(self._parts)))
        self.last_end = self._cursor.at

    def _note(self, piece: CallPiece) -> None:
        if len(self.calls) < self._most:
            self.pieces.append(piece)
