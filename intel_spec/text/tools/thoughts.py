"""Calls that a model makes without leaving its thinking, as Qwen3.5 does."""

from collections.abc import Mapping

from intel_spec.text.cursor import before_partial
from intel_spec.text.tools.calls import Json
from intel_spec.text.tools.finder import CallFinder
from intel_spec.text.tools.syntax import Syntax


class CallsInThought:
    """This moves calls from the thinking to the answer, if they are the last that a model says.

    A call that anything else follows was only considered. Until that is known, it is held back.
    """

    def __init__(self, syntax: Syntax, schemas: Mapping[str, Json]) -> None:
        self._syntax, self._schemas = syntax, schemas
        self._held = ""
        self._trial: CallFinder | None = None  # has read what is held, which begins with an opener
        self.has_answer = False

    @property
    def may_end_in_call(self) -> bool:
        return self._trial is not None

    def add(self, thinking: str, answer: str, is_last: bool, is_cut: bool) -> tuple[str, str]:
        """Takes and gives the new thinking and the new answer."""
        self.has_answer |= bool(answer)
        if self.has_answer or is_cut or not self._schemas:
            thinking, self._held = self._held + thinking, ""
            return thinking, answer
        self._held, shown, unread = self._held + thinking, "", thinking
        while True:
            if not self._trial:
                start, is_opener = self._next_start(is_last)
                shown += self._release(len(self._held[:start].rstrip()))
                if not is_opener:
                    return shown, ""
                self._trial, unread = CallFinder(self._syntax, self._schemas), self._held
            has_words = bool(self._trial.add(unread, is_last)[0].strip())
            if not (has_words or is_last):
                return shown, ""
            names = {call.name for call in self._trial.calls}
            if (
                names
                and names <= self._schemas.keys()
                and not (has_words or self._trial.has_garbled)
            ):
                return shown, self._release(len(self._held)).lstrip()
            self._trial = None
            shown += self._release(len(self._held) - len(self._held.lstrip()) + 1)

    def _next_start(self, is_last: bool) -> tuple[int, bool]:
        """Gives the first place where calls may start, and whether an opener is whole there."""
        held, starts = self._held, self._syntax.starts
        if places := [at for start in starts if (at := held.find(start)) >= 0]:
            return min(places), True
        return len(held) if is_last else before_partial(held, starts), False

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        return text
