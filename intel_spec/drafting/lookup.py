"""Guesses from the text itself: what followed the same tokens before."""

from collections.abc import Sequence

from intel_spec.decoding.drafter import Draft
from intel_spec.decoding.verification import Guess

# Suffix lengths, longest first, and how often one earlier match of that length is right. The
# cost-aware policy corrects these from experience.
_MATCHES = ((12, 0.9), (6, 0.75), (4, 0.6), (3, 0.5), (2, 0.35), (1, 0.18))
_LONGEST = _MATCHES[0][0]


class SuffixIndex:
    """Hash tables over a few suffix lengths, so each token costs a constant amount of work."""

    def __init__(self, prediction: Sequence[int] = (), longest: int | None = None) -> None:
        self._matches = [each for each in _MATCHES if each[0] <= (longest or _LONGEST)]
        # From a suffix to its favourite continuation, that one's lead in votes, and all votes.
        self._seen: dict[int, tuple[int, int, int]] = {}
        self._indexed = 0
        self._prediction = prediction

    def guess(self, tokens: Sequence[int], draft: Draft) -> Guess | None:
        """`tokens` may only grow between calls."""
        self._add(tokens, self._indexed)
        self._indexed = len(tokens)
        if self._prediction:  # last, so that it wins a tie with the text that it revises
            self._add(self._prediction, 0)
            self._prediction = ()
        tail = (*tokens[-_LONGEST:], *(guess.token for guess in draft[-_LONGEST:]))
        for length, reliability in self._matches:
            if length <= len(tail) and (found := self._seen.get(hash(tail[-length:]))):
                token, lead, votes = found
                doubt = (1 - reliability) / min(lead, 3) ** 0.7
                return Guess(token, (1 - doubt) * (lead + votes) / (2 * votes), origin="lookup")
        return None

    def _add(self, tokens: Sequence[int], start: int) -> None:
        seen = self._seen
        for position in range(start, len(tokens)):
            token, tail = (
                int(tokens[position]),
                tuple(tokens[max(0, position - _LONGEST) : position]),
            )
            for length, _ in self._matches:
                if length <= position:
                    favourite, lead, votes = seen.get(key := hash(tail[-length:]), (token, 0, 0))
                    # A majority vote in one pass (Boyer and Moore), where the newer wins a tie.
                    lead += 1 if token == favourite else -1
                    seen[key] = (favourite, lead, votes + 1) if lead else (token, 1, votes + 1)
