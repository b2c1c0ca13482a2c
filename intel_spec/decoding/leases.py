"""A slot of a cache with its text, and what it has in common with others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from intel_spec.decoding.runner import Slot
from intel_spec.decoding.scopes import Scope, share_all, share_whole_parts


@dataclass(eq=False)
class Lease:
    """A lease is a slot of the cache, with the text that it holds."""

    slot: Slot
    scope: Scope | None
    tokens: Sequence[int]  # the holder's own list, which may grow
    cached: int  # how many of them the slot holds; the holder keeps it true
    evict: Callable[[], None] | None = None  # makes the holder give it back
    part_ends: set[int] = field(default_factory=set)  # where a stranger's reuse of it may end
    # The slots that it descends from, each with the length of the pages that it has from there.
    ancestors: dict[Slot, int] = field(default_factory=dict)
    reused: int = 0  # of its tokens, which it did not have to read
    last_used: int = 0  # how many tokens all leases had read when it was given back

    def shares(self, tokens: Sequence[int], scope: Scope | None) -> int:
        """Gives how many of its tokens a sequence of that scope may take for its own."""
        is_trusted = share_all(self.scope, scope)
        if not (is_trusted or share_whole_parts(self.scope, scope)):
            return 0
        length = common_length(tokens, self.tokens, len(tokens))
        return length if is_trusted else max((n for n in self.part_ends if n <= length), default=0)

    def note_part_ends(self) -> None:
        if self.scope and self.scope.client:
            self.part_ends |= self.scope.client.part_ends(self.tokens)

    def lineage(self, length: int) -> dict[Slot, int]:
        """Gives the ancestors of its first tokens, of which its own slot is one."""
        return {slot: min(n, length) for slot, n in self.ancestors.items()} | {self.slot: length}

    def own_tokens(self, others: Iterable["Lease"]) -> int:
        """Counts the cached tokens whose pages none of the others holds."""
        mine = self.lineage(self.cached)
        theirs = (other.lineage(other.cached) for other in others if other is not self)
        shared = (min(n, mine.get(slot, 0)) for each in theirs for slot, n in each.items())
        return self.cached - max(shared, default=0)


def common_length(first: Sequence[int], second: Sequence[int], limit: int) -> int:
    pairs = zip(range(limit), first, second, strict=False)
    return next((n for n, a, b in pairs if a != b), min(limit, len(first), len(second)))
