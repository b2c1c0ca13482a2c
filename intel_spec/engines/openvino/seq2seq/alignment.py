"""Reads a finished text once more, to see where in the input each token's attention lies."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov

from intel_spec.decoding.runner import EncoderInput, Feed, Floats
from intel_spec.engines.openvino.seq2seq.encoder import Encoder
from intel_spec.engines.openvino.seq2seq.graph import Decoder
from intel_spec.engines.openvino.seq2seq.stock import build_stock, stock_inputs


class Aligner:
    """It has a graph of its own, compiled on first use, since the kernels keep no scores."""

    def __init__(
        self,
        read_decoder: Callable[[], Decoder],
        compile_graph: Callable[[ov.Model], ov.CompiledModel],
        encoder: Encoder,
    ) -> None:
        self._read_decoder, self._compile, self._encoder = read_decoder, compile_graph, encoder

    def attention(
        self, source: EncoderInput, tokens: Sequence[int], heads: Sequence[Sequence[int]]
    ) -> Floats:
        """Gives [head, token, frame] for these pairs of a layer and one of its heads."""
        states = [each[None] for each in self._encoder.keys_and_values(source)]
        inputs = stock_inputs(self._request, Feed(0, 0, tokens), states, states, None)
        _, *queries = self._request.infer(inputs, share_inputs=True).values()
        scores = np.stack([queries[n][0, head] @ states[2 * n][0, head].T for n, head in heads])
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
        return shares

    @functools.cached_property
    def _request(self) -> ov.InferRequest:
        model = build_stock(self._read_decoder(), gives_queries=True)
        return self._compile(model).create_infer_request()
