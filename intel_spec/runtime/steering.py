"""Says which tokens an answer may go on with: by its grammar, and by its budget for thinking."""

from collections.abc import Collection, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.runner import Floats
from intel_spec.options import as_list
from intel_spec.runtime.request.request import Request
from intel_spec.text.reply import Phase
from intel_spec.text.tokenizer import Tokenizer

Mask = NDArray[np.bool_]


class Steering:
    """This masks an answer's tokens. Its grammar waits while the model thinks or may begin to."""

    def __init__(self, request: Request, ends: Collection[int], tokenizer: Tokenizer) -> None:
        reading, self._size = request.reading, request.limits.vocabulary
        self._grammar = request.grammar and request.grammar.copy()
        self._phase, self._budget, self._thought = reading.phase, reading.most_thinking, 0
        self._opener, self._closer = (tokenizer.encode(t, False) for t in reading.syntax.thinking)
        self._ends, self._tokenizer = list(ends), tokenizer
        self._undecided: list[int] = []  # tokens that may be the answer's, or open the thinking

    def allowed(self) -> Mask | None:
        if self._phase == "thinking":
            return self._allowed_in_thought()
        if not self._grammar or self._phase == "answer":
            return self._grammar.allowed() if self._grammar else None
        allowed = self._grammar.allowed_after(self._undecided)
        said = self._undecided
        while said and said[0] != self._opener[0] and not self._tokenizer.piece(said[0]).strip():
            said = said[1:]  # white space may come first, and some openers start with it
        allowed[self._opener[len(said) :][:1] if said == self._opener[: len(said)] else []] = True
        return allowed

    def advance(self, token: int, phase: Phase) -> None:
        """`phase` is the one after the token."""
        if "thinking" in (self._phase, phase):
            self._thought, self._undecided = self._thought + 1, []
        else:
            self._undecided.append(token)
        while phase == "answer" and self._undecided and self._grammar:
            self._grammar.advance(self._undecided.pop(0))
        self._phase = phase

    def allowed_after(self, guesses: list[int]) -> Mask | None:
        grammar = self._grammar if self._phase == "answer" else None
        return grammar.allowed_after(guesses) if grammar else None

    def forced_after(self, guesses: list[int]) -> int | None:
        grammar = self._grammar if self._phase == "answer" else None
        return grammar.forced_after(guesses) if grammar else None

    def _allowed_in_thought(self) -> Mask | None:
        if self._budget is not None and (over := self._thought - self._budget) >= 0:
            allowed = np.zeros(self._size, np.bool_)
            allowed[self._closer[over % len(self._closer)]] = True
            return allowed
        return ~np.isin(np.arange(self._size), self._ends) if self._grammar else None


class ThoughtCloser:
    """This makes a model close its thinking where it would end its turn without an answer.

    SmolLM3 does that after a tool's result, which would leave its agent with nothing.
    """

    def __init__(self, newline: int, closer: int, ends: Sequence[int]) -> None:
        self._newline, self._closer, self._ends = newline, closer, ends

    @classmethod
    def of(cls, request: Request, tokenizer: Tokenizer) -> Self | None:
        """It serves only requests with tools, since it needs the scores of each token."""
        reading, stopping = request.reading, request.stopping
        closer = tokenizer.added.get(reading.syntax.thinking[1])
        if closer is None or closer in stopping.ends:
            return None
        ends = [each for each in as_list(stopping.eos_token_id) if each in tokenizer.controls]
        is_needed = ends and reading.most_calls and reading.phase != "answer"
        if not is_needed:
            return None
        *_, newline = closer, *tokenizer.encode("\n", starts_text=False)
        return cls(newline, closer, ends)

    def redirect(self, scores: Floats, last: int) -> Floats:
        """A line ends first, since a model does not recognize a closer in mid-line as its own."""
        moved, token = scores.copy(), self._closer if last == self._newline else self._newline
        moved[token] = scores[[token, *self._ends]].max()
        moved[self._ends] = -np.inf
        return moved

    def without_ends(self, scores: Floats) -> Floats:
        """Until its answer begins, a model may neither stop nor close its thought again."""
        kept = scores.copy()
        kept[[self._closer, *self._ends]] = -np.inf
        return kept
