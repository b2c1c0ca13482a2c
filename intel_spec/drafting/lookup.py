"""Guesses from the text itself: what followed the same tokens before."""

from collections import deque
from collections.abc import Sequence

from intel_spec.decoding.drafter import Draft
from intel_spec.decoding.verification import Guess, Origin

# Suffix lengths, longest first, and how often one earlier match of that length is right. The
# cost-aware policy corrects these from experience.
_MATCHES = ((12, 0.9), (6, 0.75), (4, 0.6), (3, 0.5), (2, 0.35), (1, 0.18))
_LONGEST = _MATCHES[0][0]
_SHORTEST_REMEMBERED = 3
_REMEMBERED_TOKENS = 1 << 14  # in each of two tables, of about 10 MB


class SuffixIndex:
    """Hash tables over a few suffix lengths, so each token costs a constant amount of work."""

    def __init__(
        self, prediction: Sequence[int] = (), longest: int | None = None, shortest: int = 1
    ) -> None:
        self._matches = [each for each in _MATCHES if shortest <= each[0] <= (longest or _LONGEST)]
        # From a suffix to its favourite continuation, that one's lead in votes, and all votes.
        self._seen: dict[int, tuple[int, int, int]] = {}
        self._indexed = 0
        self._prediction = prediction

    def guess(self, tokens: Sequence[int], draft: Draft) -> Guess | None:
        """`tokens` may only grow between calls."""
        self.add(tokens, self._indexed)
        self._indexed = len(tokens)
        if self._prediction:  # last, so that it wins a tie with the text that it revises
            self.add(self._prediction, 0)
            self._prediction = ()
        return self.find(tokens, draft, "lookup")

    def find(self, tokens: Sequence[int], draft: Draft, origin: Origin) -> Guess | None:
        tail = (*tokens[-_LONGEST:], *(guess.token for guess in draft[-_LONGEST:]))
        for length, reliability in self._matches:
            if length <= len(tail) and (found := self._seen.get(hash(tail[-length:]))):
                token, lead, votes = found
                doubt = (1 - reliability) / min(lead, 3) ** 0.7
                return Guess(token, (1 - doubt) * (lead + votes) / (2 * votes), origin=origin)
        return None

    def add(self, tokens: Sequence[int], start: int) -> None:
        seen = self._seen
        for position in range(start, len(tokens)):
            token = int(tokens[position])
            tail = tuple(tokens[max(0, position - _LONGEST) : position])
            for length, _ in self._matches:
                if length <= position:
                    favourite, lead, votes = seen.get(key := hash(tail[-length:]), (token, 0, 0))
                    # A majority vote in one pass (Boyer and Moore), where the newer wins a tie.
                    lead += 1 if token == favourite else -1
                    seen[key] = (favourite, lead, votes + 1) if lead else (token, 1, votes + 1)


class EarlierAnswers:
    """An index of the latest answers. When it is full, its older half goes."""

    def __init__(self) -> None:
        self._halves, self._room = deque[SuffixIndex](maxlen=2), 0

    def add(self, tokens: Sequence[int], start: int) -> None:
        """The answer begins at `start`."""
        start = max(start, len(tokens) - _REMEMBERED_TOKENS)
        if (length := len(tokens) - start) > self._room or not self._halves:
            self._halves.appendleft(SuffixIndex(shortest=_SHORTEST_REMEMBERED))
            self._room = _REMEMBERED_TOKENS
        self._halves[0].add(tokens, start)
        self._room -= length

    def guess(self, tokens: Sequence[int], draft: Draft) -> Guess | None:
        return next(filter(None, (h.find(tokens, draft, "memory") for h in self._halves)), None)
