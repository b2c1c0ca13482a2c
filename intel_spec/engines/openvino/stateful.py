"""Runs a graph that cannot be paged, so that its states can only go forward."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov

from intel_spec.decoding.runner import (
    Counters,
    EncoderInput,
    Feed,
    Floats,
    HostLogits,
    Limits,
    Logits,
    Slot,
)
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.base.paged.runner import PASS_TOKENS
from intel_spec.engines.base.paged.text import Position, SlotText
from intel_spec.engines.openvino.config import plugin_config, use_stock_kernels
from intel_spec.engines.openvino.embeddings import EMBEDDINGS, accept_embeddings, embedding_inputs
from intel_spec.engines.openvino.graphs import compile_model, read_decoder
from intel_spec.errors import UsageError
from intel_spec.routing.route import Route

_SLOTS = 4  # unless max_batch says otherwise. Each has states and scratch memory of its own
PLAIN = "it decodes plainly, since this graph cannot take a guess back"


class StatefulRunner:
    """A slot that must go back starts again, and reads all its text anew."""

    def __init__(self, compiled: ov.CompiledModel, limits: Limits) -> None:
        embeds = any(EMBEDDINGS in port.get_names() for port in compiled.inputs)
        self.limits = replace(limits, resumes=True, rolls_back=False, embeds=embeds)
        self.counters, self._compiled, self._numbers = Counters(), compiled, itertools.count()
        self._requests: dict[Slot, ov.InferRequest] = {}
        self._texts: dict[Slot, SlotText] = {}
        self._held: dict[Slot, int | None] = {}  # tokens in its states; None after an interruption

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        slot = next(self._numbers)
        self._requests[slot] = self._compiled.create_infer_request()
        self._texts[slot], self._held[slot] = SlotText(), 0
        return slot

    def release(self, slot: Slot) -> None:
        del self._requests[slot], self._texts[slot], self._held[slot]

    def resumable(self, slot: Slot, length: int) -> int:
        return length if length == self._held[slot] else 0

    def remember_after(self, tokens: Collection[int]) -> None:
        """It takes no snapshots."""

    def warm_up(self) -> None:
        self.forward([Feed(slot := self.open(), 0, [0, 0])])
        self.release(slot)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        return [HostLogits(self._read(feed)) for feed in feeds]

    def _read(self, feed: Feed) -> Floats:
        slot, request, text = feed.slot, self._requests[feed.slot], self._texts[feed.slot]
        if feed.start != self._held[slot]:
            request.reset_state()
            feed = Feed(slot, 0, [*text.tokens[: feed.start], *feed.tokens], feed.num_logits)
        self._held[slot], rows = None, []
        for first in range(0, len(feed.tokens), PASS_TOKENS):
            piece = feed.piece(first, first + PASS_TOKENS)
            inputs = stateful_inputs(self._compiled, piece.tokens, text.write(piece), piece.start)
            logits = request.infer(inputs, share_outputs=True)["logits"][0]
            rows.append(logits[len(logits) - piece.num_logits :].copy())
        self._held[slot] = len(text.tokens)
        return np.concatenate(rows)


def stateful_inputs(
    model: Any, tokens: Sequence[int], positions: Sequence[Position], start: int = 0
) -> dict[str, Any]:
    """Fills whichever inputs a model has, compiled or not, for one sequence."""
    ports = {port.get_any_name(): port for port in model.inputs}
    # The places in the text, and then each axis.
    axes = np.array([range(start, start + len(tokens)), *zip(*positions, strict=True)], np.int64)
    has_axes = "position_ids" in ports and len(ports["position_ids"].get_partial_shape()) == 3
    inputs = embedding_inputs(ports, tokens) | {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, start + len(tokens)), np.int64),
        "position_ids": axes[:, None] if has_axes else axes[:1],
        "beam_idx": np.zeros(1, np.int32),
    }
    return {name: value for name, value in inputs.items() if name in ports}


def load_stateful(route: Route, output_ids: Sequence[int] | None) -> tuple[StatefulRunner, Engine]:
    folder, device, options = route.folder, route.device, route.options
    if options.cache_size:
        raise UsageError(
            f"cache_size cannot bound the states of {folder.path} on these kernels. Use max_batch."
        )
    (config, users), core = plugin_config(device, options), ov.Core()
    model, vocabulary = read_decoder(core, folder, output_ids)
    if folder.sees:
        accept_embeddings(model)
    engine = use_stock_kernels(model, route, config)
    compiled = compile_model(core, model, device.openvino_name, config, users)
    most = folder.short_context or folder.context
    context = min(most, options.max_context or most)
    limits = Limits(context, vocabulary, slots=options.max_batch or _SLOTS, chunk=PASS_TOKENS)
    return StatefulRunner(compiled, limits), replace(engine, reason=f"{engine.reason}; {PLAIN}")
