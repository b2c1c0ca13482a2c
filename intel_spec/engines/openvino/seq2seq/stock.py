"""The decoder on OpenVINO's own kernels, one sequence at a time, with its cache as inputs."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as opset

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
from intel_spec.engines.openvino.seq2seq.encoder import Encoder
from intel_spec.engines.openvino.seq2seq.graph import Decoder

_HEADS_FIRST = [0, 2, 1, 3]


def build_stock(decoder: Decoder, gives_queries: bool = False) -> ov.Model:
    """After the logits come each layer's keys and values, or else its scaled cross-queries."""
    heads, size, outputs = decoder.heads, decoder.head_size, list[ov.Output]()
    mask = decoder.add_input("mask", [1, -1, -1, -1], ov.Type.f32)

    def attend(layer: int, scale: float, tensors: Sequence[ov.Output]) -> ov.Output:
        queries, *new = (
            opset.transpose(opset.reshape(each, [1, -1, heads, size], False), _HEADS_FIRST)
            for each in tensors
        )
        names = (f"{'past' if new else 'source'}.{2 * layer + n}" for n in (0, 1))
        states = [decoder.add_input(name, [1, heads, -1, size], ov.Type.f32) for name in names]
        if new:
            states = [
                opset.concat(list(pair), 2).output(0) for pair in zip(states, new, strict=True)
            ]
        if not gives_queries:
            outputs.extend(states if new else ())
        elif not new:
            outputs.append(opset.multiply(queries, np.float32(scale)).output(0))
        added = mask if new else opset.constant(np.zeros((1, 1), np.float32))
        mixed = opset.scaled_dot_product_attention(queries, *states, added, np.float32(scale))
        joined = opset.reshape(opset.transpose(mixed, _HEADS_FIRST), [1, -1, heads * size], False)
        return joined.output(0)

    return decoder.rebuild(attend, outputs)


def stock_inputs(
    request: ov.InferRequest,
    feed: Feed,
    source: Sequence[Floats],
    past: Sequence[Floats],
    biases: Floats | None,
) -> dict[str, Any]:
    count, biases = len(feed.tokens), np.zeros((1, 1), np.float32) if biases is None else biases
    positions = np.arange(feed.start, feed.start + count, dtype=np.int32)
    distances = positions[:, None] - np.arange(feed.start + count)
    added = biases[:, distances.clip(0, biases.shape[1] - 1)]
    inputs = {
        "input_ids": np.array(feed.tokens, np.int64),
        "position_ids": positions,
        "logit_rows": np.arange(count - max(1, feed.num_logits), count, dtype=np.int32),
        "mask": np.where(distances < 0, np.finfo(np.float32).min, added)[None],
        **{f"source.{n}": each for n, each in enumerate(source)},
        **{f"past.{n}": each[:, :, : feed.start] for n, each in enumerate(past)},
    }
    names = (port.get_any_name() for port in request.model_inputs)
    return {name: np.ascontiguousarray(inputs[name]) for name in names}


class StockSeq2SeqRunner:
    """The decoder of Whisper or T5 on the stock kernels."""

    def __init__(
        self, compiled: ov.CompiledModel, limits: Limits, encoder: Encoder, biases: Floats | None
    ) -> None:
        self.limits = replace(limits, forks=True)
        self.counters = Counters()
        self._request = compiled.create_infer_request()
        self._encoder, self._biases = encoder, biases
        self._slots = itertools.count()
        # The source's and the sequence's own. No array is ever changed, so slots may share them.
        self._states: dict[Slot, tuple[list[Floats], list[Floats]]] = {}

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        source = [each[None] for each in self._encoder.keys_and_values(encoder_input)]
        self._states[slot := next(self._slots)] = source, source
        return slot

    def fork(self, slot: Slot, length: int) -> Slot:
        self._states[child := next(self._slots)] = self._states[slot]
        return child

    def release(self, slot: Slot) -> None:
        del self._states[slot]

    def warm_up(self) -> None:
        self._encoder.compile()

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        return [self._run(feed) for feed in feeds]

    def _run(self, feed: Feed) -> Logits:
        source, past = self._states[feed.slot]
        used = stock_inputs(self._request, feed, source, past, self._biases)
        logits, *past = self._request.infer(used, share_inputs=True).values()
        self._states[feed.slot] = source, past
        return HostLogits(logits[0])
