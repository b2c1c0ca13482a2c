"""A draft model's cache of one sequence, which follows a text that is often taken back."""

from collections.abc import Sequence

from intel_spec.decoding.leases import common_length
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import Feed
from intel_spec.decoding.scopes import Scope


class DraftSlot:
    """This is one sequence's slot in a draft model, with the tokens that it has read."""

    def __init__(self, prefixes: PrefixCache, tokens: Sequence[int], scope: Scope | None) -> None:
        self._prefixes = prefixes
        self._tokens, self._committed = list(tokens), len(tokens)
        self._lease = prefixes.acquire(self._tokens, scope)

    @property
    def has_room(self) -> bool:
        return bool(self._prefixes.fitting([len(self._tokens)], [self._lease]))

    def known(self, start: int, tail: Sequence[int]) -> int:
        """The cached tokens that hold if the text goes on with `tail` from `start`.

        The last token never counts, since it is fed for its logits.
        """
        cached = self._lease.cached
        same = common_length(self._tokens[start:cached], tail, len(tail))
        return min(cached, start + same, start + len(tail) - 1)

    def feed(
        self, start: int, tail: Sequence[int], committed: int, foreseen: Sequence[int] = ()
    ) -> Feed:
        """Call `fed` once the pass is done, so that an interrupted one leaves nothing false."""
        self._lease.cached = known = self.known(start, tail)
        self._tokens[start:] = *tail, *foreseen
        self._committed = max(0, committed)
        return Feed(
            self._lease.slot, known, self._tokens[known:], 1 + len(foreseen), None, committed
        )

    def fed(self) -> None:
        self._lease.cached = len(self._tokens)

    def release(self) -> None:
        self._lease.cached = min(self._lease.cached, self._committed)  # the rest are guesses
        self._prefixes.finish(self._lease)
