"""Parts the calls in an answer from its content, in any syntax."""

import json
import math
import re
from collections.abc import Mapping

from intel_spec.text.cursor import Cursor, CutOffError, MalformedError, Read
from intel_spec.text.tools.calls import CallLog, CallPiece, Json, ToolCall
from intel_spec.text.tools.syntax import Syntax

_LEFTOVERS = re.compile(r"[\s,;)\]}]*")  # of a call whose brackets do not add up


class CallFinder:
    """This finds calls, and leaves other markup as content unless a call `is_forced`."""

    def __init__(
        self,
        syntax: Syntax,
        schemas: Mapping[str, Json],
        most: float = math.inf,
        is_forced: bool = False,
    ) -> None:
        self.has_garbled = False  # whether the arguments of a call were past repair
        self._syntax, self._is_forced, self._cursor = syntax, is_forced, Cursor()
        self._log = CallLog(self._cursor, schemas, most)
        self._content = self._space = ""  # space waits, since that before a call is dropped
        self._is_cut = self._is_done = False
        self._reader = self._read()

    @property
    def calls(self) -> list[ToolCall]:
        return self._log.calls

    @property
    def is_done(self) -> bool:
        """Whether the `most` calls have been read, with the markup that closes them."""
        return self._is_done or self._log.has_surplus

    @property
    def has_surplus(self) -> bool:
        """Whether the text goes on after the `most` calls."""
        return self._log.has_surplus or (self._is_done and bool(self._cursor.rest.strip()))

    def add(
        self, text: str, is_last: bool = False, is_cut: bool = False
    ) -> tuple[str, list[CallPiece], list[ToolCall]]:
        """Gives the new content, the new pieces, and the calls that those have finished.

        A call that has begun is always finished, unless the text `is_cut` by a limit.
        """
        known, self._is_cut = len(self.calls), is_cut
        self._cursor.feed(self._reader, text, is_last)
        content, pieces = "" if self._is_forced else self._content, self._log.pieces
        self._content, self._log.pieces = "", []
        return content, pieces, self.calls[known:]

    def _read(self) -> Read[None]:
        cursor, syntax = self._cursor, self._syntax
        if syntax.unmarked:
            self._say((yield from cursor.skip_space()))
            if (yield from cursor.peek(*syntax.unmarked)):
                yield from self._read_calls("")
        while not self._is_done and (opener := (yield from cursor.scan(syntax.starts, self._say))):
            yield from self._read_calls(opener)
        is_cut_opener = self.calls and len(cursor.rest) > 1
        if not (self._is_done or is_cut_opener):
            self._content += self._space + cursor.rest

    def _read_calls(self, opener: str) -> Read[None]:
        cursor, log, start = self._cursor, self._log, self._cursor.at
        log.is_unmarked = opener not in self._syntax.openers
        if log.is_unmarked:
            cursor.at -= len(opener)
        try:
            yield from self._syntax.read(cursor, log)
        except MalformedError as error:
            is_cut_off = isinstance(error, CutOffError)
            if log.is_open:
                yield from self._end_broken_call()
                is_cut_off = log.is_open
            if is_cut_off and self.calls:
                cursor.at = len(cursor.text)
            elif log.last_end > start:
                cursor.at = log.last_end
            else:
                cursor.at = len(cursor.text) if log.is_open else start
                return self._say(opener + cursor.text[start : cursor.at])
            yield from self._skip_leftovers()
        self._space, self._is_done = "", log.is_full
        return None if self._is_done else (yield from self._skip_leftovers())

    def _end_broken_call(self) -> Read[None]:
        """A guess could run a tool on half of a text. So what is past repair stays invalid JSON."""
        cursor, log, parts = self._cursor, self._log, list[str]()
        marker = yield from cursor.scan(
            [*self._syntax.closers, *self._syntax.openers], parts.append
        )
        if not marker and self._is_cut:
            return
        rest = ("".join(parts) + ("" if marker else cursor.rest)).rstrip()
        cursor.at = cursor.at - len(marker) if marker else len(cursor.text)
        log.write("}" if not rest and _is_json(log.arguments + "}") else rest)
        log.end()
        self.has_garbled |= not _is_json(log.arguments)

    def _skip_leftovers(self) -> Read[None]:
        yield from self._cursor.span(_LEFTOVERS)
        yield from self._cursor.take(*self._syntax.closers)
        yield from self._cursor.skip_space()

    def _say(self, text: str) -> None:
        text = self._space + text
        end = len(text.rstrip())
        self._content, self._space = self._content + text[:end], text[end:]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
