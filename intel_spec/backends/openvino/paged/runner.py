"""Runs ragged feeds through a compiled graph with paged attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov

from intel_spec.backends.openvino.paged.caches import PagedCache
from intel_spec.decoding.runner import (
    SLOT_SLACK,
    Counters,
    EncoderInput,
    Feed,
    Floats,
    HostLogits,
    Limits,
    Logits,
    Slot,
)

# The most tokens in one pass. It bounds the activations' memory, whatever the prompt's length.
PASS_TOKENS = 192


class PagedRunner:
    def __init__(
        self,
        compiled: ov.CompiledModel,
        limits: Limits,
        cache: PagedCache,
        shorten: Callable[[int], ov.CompiledModel] | None = None,
    ) -> None:
        """`shorten` compiles the model's first layers with its head."""
        self.limits = replace(
            limits,
            chunk=limits.chunk or PASS_TOKENS,
            forks=True,
            trees=limits.trees and bool(cache.layouts),
            token_bytes=cache.token_bytes,
        )
        self.cache, self.pages = cache, cache.pages
        self.counters = Counters()
        self._shorten = shorten
        self._pass_tokens = limits.chunk or PASS_TOKENS
        self._request = compiled.create_infer_request()
        self._logits = compiled.output("logits")
        self._inputs = {
            port.get_any_name(): (port, port.get_element_type().to_dtype())
            for port in compiled.inputs
            if "_cache" not in port.get_any_name()
        }
        cache.bind(compiled, self._request)

    def early_exit(self, layers: int) -> "PagedRunner":
        """On the same cache and slots."""
        assert self._shorten
        return PagedRunner(self._shorten(layers), self.limits, self.cache)

    def limit_cache(self, tokens: int) -> None:
        context = min(self.limits.context, tokens - SLOT_SLACK)
        self.limits = replace(self.limits, context=context, cache_tokens=tokens)
        self.pages.most_tokens = tokens

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        return self.pages.open()

    def fork(self, slot: Slot, length: int) -> Slot:
        return self.pages.fork(slot, length)

    def keep_path(self, slot: Slot, start: int, places: Sequence[int]) -> None:
        self.cache.move(slot, start, places)

    def release(self, slot: Slot) -> None:
        self.pages.release(slot)

    def warm_up(self) -> None:
        """A GPU builds its kernels for prefill and for checking on their first use."""
        slot = self.open()
        self.forward([Feed(slot, 0, [0] * min(self._pass_tokens, self.limits.context))])
        self.release(slot)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        rows: dict[Slot, list[Floats]] = {feed.slot: [] for feed in feeds}
        for feed in feeds:
            self.pages.prepare_write(feed.slot, feed.start, feed.start + len(feed.tokens))
        for pieces in split_into_passes(feeds, self._pass_tokens):
            logits, first = self._run(pieces), 0
            for piece in pieces:
                # Copied, because the next pass reuses the output tensor.
                rows[piece.slot].append(logits[first : first + piece.num_logits].copy())
                first += piece.num_logits
        return [
            HostLogits(parts[0] if len(parts) == 1 else np.concatenate(parts))
            for parts in rows.values()
        ]

    def _run(self, pieces: Sequence[Feed]) -> Floats:
        values = self._describe(pieces)
        for name, (port, dtype) in self._inputs.items():
            self._request.set_tensor(port, ov.Tensor(np.array(values[name], dtype)))
        self._request.infer(share_outputs=True)
        logits: Floats = self._request.get_tensor(self._logits).data
        return logits.reshape(-1, logits.shape[-1])

    def _describe(self, pieces: Sequence[Feed]) -> dict[str, Any]:
        tokens: list[int] = []
        positions: list[int] = []
        parents: list[int] = []
        pages: list[int] = []
        logit_rows: list[int] = []
        token_begins, page_begins = [0], [0]
        for piece in pieces:
            end = piece.start + len(piece.tokens)
            tokens += piece.tokens
            positions += _positions(piece)
            parents += piece.parents or range(-1, len(piece.tokens) - 1)
            pages += self.pages[piece.slot][: self.pages.count(end)]
            logit_rows += range(len(tokens) - piece.num_logits, len(tokens))
            token_begins.append(len(tokens))
            page_begins.append(len(pages))
        return {
            "input_ids": tokens,
            "position_ids": positions,
            "parents": parents,
            "past_lens": [piece.start for piece in pieces],
            "subsequence_begins": token_begins,
            "block_indices": pages,
            "block_indices_begins": page_begins,
            "max_context_len": max(positions) + 1,
            "logit_rows": logit_rows or [0],  # not every kernel takes an empty tensor
        }


def _positions(feed: Feed) -> Sequence[int]:
    if feed.parents is None:
        return range(feed.start, feed.start + len(feed.tokens))
    positions: list[int] = []
    for parent in feed.parents:
        positions.append(feed.start if parent < 0 else positions[parent] + 1)
    return positions


def split_into_passes(feeds: Sequence[Feed], pass_tokens: int) -> Iterator[list[Feed]]:
    """Cuts feeds into pieces, and groups those into passes of at most `pass_tokens` tokens."""
    pieces: list[Feed] = []
    room = pass_tokens
    for feed in feeds:
        if feed.parents and len(feed.tokens) > room:  # a tree stays whole
            yield pieces
            pieces, room = [], pass_tokens
        done = 0
        while done < len(feed.tokens):
            end = min(len(feed.tokens), done + room)
            pieces.append(feed.piece(done, end))
            room, done = room - (end - done), end
            if not room:
                yield pieces
                pieces, room = [], pass_tokens
    if pieces:
        yield pieces
