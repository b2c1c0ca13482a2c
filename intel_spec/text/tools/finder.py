"""Parts the calls in an answer from its content, in any syntax."""

import math
from collections.abc import Mapping

from intel_spec.text.cursor import Cursor, CutOffError, MalformedError, Read
from intel_spec.text.tools.calls import CallLog, CallPiece, Json, ToolCall
from intel_spec.text.tools.syntax import Syntax


class CallFinder:
    """This finds calls, and leaves other markup as content unless a call `is_forced`."""

    def __init__(
        self,
        syntax: Syntax,
        schemas: Mapping[str, Json],
        most: float = math.inf,
        is_forced: bool = False,
    ) -> None:
        self._syntax, self._is_forced, self._cursor = syntax, is_forced, Cursor()
        self._log = CallLog(self._cursor, schemas, most)
        self._content = self._space = ""  # space waits, since that before a call is dropped
        self._reader = self._read()

    @property
    def count(self) -> int:
        return len(self._log.calls)

    def add(self, text: str, is_last: bool = False) -> tuple[str, list[CallPiece], list[ToolCall]]:
        """Gives the new content, the new pieces, and the calls that those have finished."""
        known = self.count
        self._cursor.feed(self._reader, text, is_last)
        content, pieces = "" if self._is_forced else self._content, self._log.pieces
        self._content, self._log.pieces = "", []
        return content, pieces, self._log.calls[known:]

    def _read(self) -> Read[None]:
        cursor, syntax = self._cursor, self._syntax
        if syntax.unmarked:
            self._say((yield from cursor.skip_space()))
            if (yield from cursor.peek(*syntax.unmarked)):
                yield from self._read_calls("")
        while opener := (yield from cursor.scan(syntax.openers, self._say)):
            yield from self._read_calls(opener)
        if not (self.count and len(cursor.rest) > 1):  # or it is an opener that was cut off
            self._content += self._space + cursor.rest

    def _read_calls(self, opener: str) -> Read[None]:
        cursor, log, start = self._cursor, self._log, self._cursor.at
        log.is_unmarked = not opener
        try:
            yield from self._syntax.read(cursor, log)
        except MalformedError as error:
            if isinstance(error, CutOffError) and self.count:
                cursor.at = len(cursor.text)
            elif log.last_end > start:
                cursor.at = log.last_end
            else:
                cursor.at = start
                return self._say(opener)
        self._space = ""
        yield from cursor.skip_space()
        return None

    def _say(self, text: str) -> None:
        text = self._space + text
        end = len(text.rstrip())
        self._content, self._space = self._content + text[:end], text[end:]
