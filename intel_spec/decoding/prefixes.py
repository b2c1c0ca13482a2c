"""Hands out a runner's slots, and keeps finished ones for prompts that begin alike."""

from collections.abc import Collection, Sequence
from typing import Protocol, cast

from intel_spec.decoding.leases import Lease
from intel_spec.decoding.runner import SLOT_SLACK, ForkingRunner, ResumingRunner, Runner, TreeRunner
from intel_spec.decoding.scopes import Scope, is_kept, share_all
from intel_spec.errors import UsageError

_MOST_KEPT = 32
# A prefix outlasts newer ones until this many times its own length has been read for others. So an
# agent's long conversation outlasts its side requests, and one that has ended goes in the end.
_PATIENCE = 4


class Archive(Protocol):
    """An archive keeps prefixes outside of the runner."""

    def restore(self, lease: Lease, most: int) -> int:
        """Adds what it has of the lease's first `most` tokens to its slot. Gives the new length."""

    def keep(self, lease: Lease) -> None: ...

    def flush(self) -> None:
        """Waits until all that it was given is safe."""


def _serves_all_who_used(old: Lease, new: Lease) -> bool:
    is_named = new.scope and new.scope.client and new.scope.client.is_named
    return new.part_ends <= old.part_ends and (not is_named or share_all(old.scope, new.scope))


class PrefixCache:
    """This owns a runner's slots, and starts each lease from the longest known prefix."""

    def __init__(self, runner: Runner, kept_tokens: int = 0) -> None:
        """Beside the longest one, idle prefixes hold at most `kept_tokens` together."""
        self.kept_tokens = kept_tokens
        self.archive: Archive | None = None
        self._runner = runner
        self._held: list[Lease] = []
        self._idle: list[Lease] = []  # the longest unused first
        self._read = 0  # tokens, by the leases that have been given back

    def fitting(self, lengths: Sequence[int], own: Collection[Lease] = ()) -> int:
        """How many of these sequences, from the first, can hold slots if `own` are given back."""
        taken = [len(lease.tokens) for lease in self._held if lease not in own]
        fits = (self._fit([*taken, *lengths[: n + 1]]) for n in range(len(lengths)))
        return next((n for n, fit in enumerate(fits) if not fit), len(lengths))

    def require_room(self, length: int, own: Collection[Lease] = ()) -> None:
        """For a call from within another. Those who lose their slots read their text again."""
        for lease in reversed(self._held.copy()):
            if lease.evict and lease not in own and not self.fitting([length], own):
                lease.evict()
        if not self.fitting([length], own):
            raise UsageError(f"The cache has no room for {length} tokens. Raise cache_size.")

    def reusable(self, tokens: Sequence[int], scope: Scope | None) -> int:
        return self._best_match(tokens, scope, len(tokens) - 1)[1]

    def acquire(self, tokens: Sequence[int], scope: Scope | None, fresh: int = 1) -> Lease:
        """A slot with as much of the tokens as is known, short of the last `fresh`."""
        limits = self._runner.limits
        match, length = self._best_match(tokens, scope, len(tokens) - fresh)
        is_full = len(self._held) + len(self._idle) == limits.slots
        spare = self._least_missed(self._idle) if is_full else None
        if match in self._idle and (
            match is spare or match.cached <= (length if limits.forks else 2 * length)
        ):
            self._idle.remove(match)
            slot = match.slot
        else:
            if spare:
                self._drop(spare)
            if match and limits.forks:
                assert isinstance(self._runner, ForkingRunner)
                slot = self._runner.fork(match.slot, length)
            else:
                match, length = None, 0
                slot = self._runner.open(scope.encoder_input if scope else None)
        self._held.append(lease := Lease(slot, scope, tokens, length, reused=length))
        lease.ancestors = match.lineage(length) if match else {}
        lease.part_ends = {end for end in match.part_ends if end <= length} if match else set()
        lease.note_part_ends()
        if self.archive and is_kept(scope):
            self.make_room()
            lease.cached = self.archive.restore(lease, len(tokens) - fresh)
        return lease

    def keep_path(self, lease: Lease, places: Sequence[int]) -> None:
        """After a tree: the tokens at these places come next in the lease's text."""
        assert isinstance(self._runner, TreeRunner)
        self._runner.keep_path(lease.slot, lease.cached, places)
        lease.cached += len(places)

    def give_back(self, lease: Lease) -> None:
        self._held.remove(lease)
        lease.tokens, lease.evict = lease.tokens[: lease.cached], None
        lease.note_part_ends()
        self._read += max(0, lease.cached - lease.reused)
        self._use(lease)
        if self.archive and is_kept(lease.scope):
            self.archive.keep(lease)
        if not lease.cached or not self.kept_tokens or self._is_repeat(lease):
            self._drop(lease)
        while len(self._idle) > _MOST_KEPT or self._tokens_beside_longest() > self.kept_tokens:
            self._drop(self._least_missed(self._idle[:-1]))

    def finish(self, lease: Lease) -> None:
        """Gives back a lease whose scope has no other, as in a draft's cache."""
        self.give_back(lease)
        self.end(lease.scope)

    def make_room(self) -> None:
        """Drops idle prefixes until every held sequence can take its next pass."""
        while self._idle and not self._fit([len(each.tokens) for each in self._held + self._idle]):
            self._drop(self._least_missed(self._idle))

    def end(self, scope: Scope | None) -> None:
        """After a scope's last sequence: drops its prefixes, unless they are for later calls."""
        for lease in [each for each in self._idle if each.scope is scope and not is_kept(scope)]:
            self._drop(lease)

    def forget_kept(self) -> None:
        for lease in [each for each in self._idle if is_kept(each.scope)]:
            self._drop(lease)

    def _fit(self, lengths: Sequence[int]) -> bool:
        """Shared pages count for each sharer, since a write would part them."""
        limits = self._runner.limits
        tokens = sum(lengths) + (SLOT_SLACK + limits.slot_tokens) * len(lengths)
        return len(lengths) <= (limits.slots or len(lengths)) and tokens <= (
            limits.cache_tokens or tokens
        )

    def _best_match(
        self, tokens: Sequence[int], scope: Scope | None, limit: int
    ) -> tuple[Lease | None, int]:
        best, longest, limits = None, 0, self._runner.limits
        for lease in self._idle[::-1] + (self._held if limits.forks else []):
            is_alike = limits.is_long(len(lease.tokens)) == limits.is_long(len(tokens))
            if is_alike and lease.cached > longest:
                length = min(lease.shares(tokens, scope), limit, lease.cached)
                if (length := self._resumable(lease, length)) > longest:
                    best, longest = lease, length
        return best, longest

    def _resumable(self, lease: Lease, length: int) -> int:
        if not self._runner.limits.resumes:
            return length
        return cast(ResumingRunner, self._runner).resumable(lease.slot, length)

    def _is_repeat(self, lease: Lease) -> bool:
        """An older copy of the same text counts as just used."""
        is_long = self._runner.limits.is_long
        for other in self._idle[:-1]:
            is_same = other.shares(lease.tokens, lease.scope) == lease.cached
            is_alike = is_long(other.cached) == is_long(lease.cached)
            is_as_useful = is_alike and _serves_all_who_used(other, lease)
            if is_same and is_as_useful and self._resumable(other, lease.cached) == lease.cached:
                self._idle.remove(other)
                self._use(other)
                return True
        return False

    def _use(self, lease: Lease) -> None:
        lease.last_used = self._read
        self._idle.append(lease)

    def _tokens_beside_longest(self) -> int:
        """Shared pages count once."""
        leases = sorted(self._idle, key=lambda each: -each.cached)
        states = self._runner.limits.slot_tokens
        return sum(leases[n].own_tokens(leases[:n]) + states for n in range(1, len(leases)))

    def _least_missed(self, leases: Sequence[Lease]) -> Lease:
        others = self._held + self._idle
        return min(leases, key=lambda each: each.last_used + _PATIENCE * each.own_tokens(others))

    def _drop(self, lease: Lease) -> None:
        self._idle.remove(lease)
        self._runner.release(lease.slot)
