"""Puts what the executor's cache holds of a text into a folder, and takes it back.

A block has the keys and values of a few tokens. Where layers forget, a text can only be resumed at
a snapshot, so those are kept too. Each entry is named by the model and the tokens up to its end.
A client may restore only as far as it can name a ticket, which is an empty entry.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intel_spec.decoding.embedded import Embedded
from intel_spec.decoding.leases import Lease
from intel_spec.decoding.runner import SLOT_SLACK, Feed, Slot
from intel_spec.decoding.scopes import Client, salt_of
from intel_spec.engines.base.paged.pages import FORGOTTEN
from intel_spec.engines.executor.prefixes.folder import Arrays, EntryFolder
from intel_spec.engines.executor.runner import ExecutorRunner
from intel_spec.engines.executor.snapshots import Snapshot
from intel_spec.environment import own_version
from intel_spec.kernels.arithmetic import KEPT_TOKENS, PAGE_TOKENS

_SNAPSHOT = "-snapshot"
_WHOLE = "-whole"  # marks the ticket at the end of a whole part, which is anybody's
_SUMMED_BYTES = 1 << 16


class ExecutorArchive:
    """The prefixes that one model has in a folder."""

    def __init__(self, runner: ExecutorRunner, folder: EntryFolder) -> None:
        self._cache, self._folder, self._key = runner.cache, folder, _fingerprint(runner)
        self._is_long = runner.limits.is_long

    def restore(self, lease: Lease, most: int) -> int:
        cache, is_long = self._cache, self._is_long(len(lease.tokens))
        if cache.texts[lease.slot].is_long != is_long and lease.cached:
            return lease.cached
        cache.texts[lease.slot].is_long = is_long
        names, held = self._names(lease), self._folder.names()
        if client := _client_of(lease):
            labels = {_WHOLE, _label(client)}
            tickets = (n for n, name in enumerate(names) for s in labels if name + s in held)
            most = min(most, max(tickets, default=0))
        slot, tokens, length, names = lease.slot, lease.tokens, lease.cached, names[: most + 1]
        first = length - length % KEPT_TOKENS
        ends = list(itertools.takewhile(lambda n: names[n] in held, _ends(first, len(names) - 1)))
        last = ends[-1] if ends else first
        if cache.forgets:
            places = range(first + 1, min(last + KEPT_TOKENS, len(names)))
            last = max((n for n in places if {names[n], names[n] + _SNAPSHOT} <= held), default=0)
        if last <= length:
            return length
        reached = length
        cache.pages.reserve(len(tokens) + SLOT_SLACK - first)
        ends = sorted({last, *_ends(first, last)})
        for end, block in zip(ends, self._folder.read_ahead([names[n] for n in ends]), strict=True):
            if block is None:
                return length if cache.forgets else reached
            self._put_block(slot, tokens, end, block)
            reached = end
        if cache.forgets:
            if (snapshot := self._folder.read(names[last] + _SNAPSHOT)) is None:
                return length
            cache.sequences[slot].resume_at(self._as_snapshot(last, snapshot), length)
        return last

    def keep(self, lease: Lease) -> None:
        names, held, room = self._names(lease), self._folder.names(), self._folder.most_bytes
        used, new = [], {}
        for name, arrays in self._entries(lease, names):
            if name not in held:
                new[name] = arrays()
                if (room := room - sum(each.nbytes for each in new[name].values())) < 0:
                    break
            used.append(name)
        if used:
            self._folder.add({name: new[name] for name in used if name in new}, used)

    def flush(self) -> None:
        self._folder.flush()

    def _entries(
        self, lease: Lease, names: list[str]
    ) -> Iterator[tuple[str, Callable[[], Arrays]]]:
        slot, client = lease.slot, _client_of(lease)
        memory, length = self._cache.sequences.get(slot), len(names) - 1
        snapshots = (
            {m.position: m for m in memory.snapshots if m.position <= length} if memory else {}
        )
        ends = {*snapshots, *_ends(0, max(snapshots, default=0) if memory else length)}
        whole = {end for end in lease.part_ends if min(ends, default=math.inf) <= end <= length}
        for end in sorted(ends | whole):
            if end in ends:
                yield names[end], partial(self._block, slot, end)
            if end in snapshots:
                yield names[end] + _SNAPSHOT, partial(self._as_entry, snapshots[end])
            if end in whole:
                yield names[end] + _WHOLE, dict
            elif client and client.is_named:
                yield names[end] + _label(client), dict

    def _names(self, lease: Lease) -> list[str]:
        """Names the text of each length, as far as its first image."""
        salt = salt_of(lease.scope)
        if (is_long := self._cache.texts[lease.slot].is_long) is None:
            return [""]
        key = self._key + _digest(salt) + bytes([is_long])
        running, names = hashlib.blake2b(key, digest_size=20), [""]
        for token in itertools.takewhile(lambda each: not isinstance(each, Embedded), lease.tokens):
            running.update(int(token).to_bytes(8))
            names.append(running.hexdigest())
        return names

    def _block(self, slot: Slot, end: int) -> Arrays:
        cache, start = self._cache, _start_of(end)
        arrays = cache.pools[0].read(
            cache.pages[slot][start // PAGE_TOKENS : cache.pages.count(end)]
        )
        states = cache.texts[slot].states[start:end]
        return _numbered("", arrays) | ({"states": np.stack(states)} if states else {})

    def _put_block(self, slot: Slot, tokens: Sequence[int], end: int, block: Arrays) -> None:
        cache, start = self._cache, _start_of(end)
        cache.prepare(Feed(slot, start, tokens[start:end]))
        cache.pools[0].write(cache.pages[slot][start // PAGE_TOKENS :], _listed("", block))
        cache.texts[slot].states += list(block.get("states", ()))

    def _as_entry(self, snapshot: Snapshot) -> Arrays:
        arrays: Arrays = {"state": snapshot.state}
        for number, own in enumerate(snapshot.windows, 1):
            pool = self._cache.pools[number]
            pages = [page for page in pool.pages[own] if page != FORGOTTEN]
            arrays |= _numbered(f"{number}.", pool.read(pages))
        return arrays

    def _as_snapshot(self, position: int, entry: Arrays) -> Snapshot:
        windows = []
        for number, pool in enumerate(self._cache.pools[1:], 1):
            arrays = _listed(f"{number}.", entry)
            count = arrays[0].shape[1]
            windows.append(own := pool.pages.open(forgotten=pool.pages.count(position) - count))
            pool.pages.prepare_write(own, len(pool.pages[own]) * PAGE_TOKENS, position)
            pool.write(pool.pages[own][-count:], arrays)
        return Snapshot(position, entry["state"], windows)


def _client_of(lease: Lease) -> Client | None:
    return lease.scope.client if lease.scope else None


def _label(client: Client) -> str:
    """Marks the tickets of one client. No client without a name gets any."""
    return "-" + _digest(client.key).hex()


def _digest(name: str | None) -> bytes:
    return hashlib.blake2b(repr(name).encode(), digest_size=16).digest()


def _ends(start: int, limit: int) -> range:
    """Gives the ends of the whole blocks between the two."""
    return range(start + KEPT_TOKENS, limit + 1, KEPT_TOKENS)


def _start_of(end: int) -> int:
    return (end - 1) // KEPT_TOKENS * KEPT_TOKENS


def _numbered(prefix: str, arrays: Sequence[NDArray[Any]]) -> Arrays:
    return {f"{prefix}{number}": array for number, array in enumerate(arrays)}


def _listed(prefix: str, arrays: Arrays) -> list[NDArray[Any]]:
    names = itertools.takewhile(arrays.__contains__, (f"{prefix}{n}" for n in itertools.count()))
    return [arrays[name] for name in names]


def _fingerprint(runner: ExecutorRunner) -> bytes:
    """Covers the weights, the layout, and the arithmetic by what it makes of a few tokens."""
    model, blob = runner.model, runner.model.packed.blob
    whole = blob.size - blob.size % _SUMMED_BYTES
    sums = blob[:whole].view(np.uint64).reshape(-1, _SUMMED_BYTES // 8).sum(axis=1)
    count = min(8, runner.limits.context, runner.limits.vocabulary)
    [logits] = runner.forward([Feed(slot := runner.open(), 0, list(range(count)))])
    states = runner.cache.texts[slot].states
    runner.release(slot)
    facts = model.description, model.instruction_set, runner.limits.token_bytes, own_version()
    digest = hashlib.sha256(repr(facts).encode())
    for array in sums, blob[whole:], logits.row(0), *states:
        digest.update(array.tobytes())
    return digest.digest()
