"""Runs passes through a compiled graph with paged attention."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov

from intel_spec.decoding.runner import Feed, Floats, Limits
from intel_spec.engines.base.paged.runner import PagedRunner
from intel_spec.engines.openvino.embeddings import EMBEDDINGS, embedding_inputs
from intel_spec.engines.openvino.mending import FREQUENCIES
from intel_spec.engines.openvino.paged.caches import STATE_TABLE, PagedCache
from intel_spec.engines.openvino.paged.graph import TREE_MASK
from intel_spec.engines.openvino.paged.layers import TAP_PREFIX
from intel_spec.errors import UsageError
from intel_spec.kernels.executor import AXES
from intel_spec.models.layers.attention import Rope


class GraphRunner(PagedRunner):
    """A model as a compiled graph with paged attention."""

    def __init__(
        self,
        compiled: ov.CompiledModel,
        limits: Limits,
        cache: PagedCache,
        rope: Rope | None = None,
        shorten: Callable[[int], ov.CompiledModel] | None = None,
    ) -> None:
        """Each pass brings the frequencies of `rope`. `shorten` compiles an early exit."""
        self._ports = {port.get_any_name(): port for port in compiled.inputs}
        trees = limits.trees and (bool(cache.layouts) or TREE_MASK in self._ports)
        self._taps = [port for port in compiled.outputs if TAP_PREFIX in str(port.get_names())]
        width = sum(port.get_partial_shape()[-1].get_length() for port in self._taps)
        super().__init__(
            replace(limits, trees=trees, embeds=EMBEDDINGS in self._ports), cache, width
        )
        self.cache, self._rope, self._shorten = cache, rope, shorten
        self._request = compiled.create_infer_request()
        self._logits = compiled.output("logits")
        self._inputs = {
            name: (port, port.get_element_type().to_dtype())
            for name, port in self._ports.items()
            if "_cache" not in name and STATE_TABLE not in name
        }
        cache.bind(compiled, self._request)

    def early_exit(self, layers: int) -> "GraphRunner":
        """On the same cache and slots."""
        if not self._shorten:
            raise UsageError(
                "Only the executor can leave a hybrid early. Drop assistant_early_exit."
            )
        limits = replace(self.limits, short_context=None)  # only the whole model can read again
        return GraphRunner(self._shorten(layers), limits, self.cache, self._rope)

    def _run(self, pieces: Sequence[Feed]) -> list[Floats]:
        values = self._describe(pieces)
        if rope := self._rope:
            frequencies = rope.long_frequencies if self._is_long(pieces[0]) else rope.frequencies
            values[FREQUENCIES] = np.reshape(frequencies, (1, -1, 1))
        for name, (port, dtype) in self._inputs.items():
            self._request.set_tensor(port, ov.Tensor(np.array(values[name], dtype)))
        self._request.infer(share_outputs=True)
        logits: Floats = self._request.get_tensor(self._logits).data
        logits = logits.reshape(-1, logits.shape[-1]).copy()  # the next pass reuses the tensor
        return [logits, *(self._request.get_tensor(port).data for port in self._taps)]

    def _describe(self, pieces: Sequence[Feed]) -> dict[str, Any]:
        layout = self._lay_out(pieces)
        axes = np.reshape(layout["positions"], (-1, AXES)).T
        places = [piece.start + n for piece in pieces for n in range(len(piece.tokens))]
        port = self._ports.get("position_ids")  # which T5 lacks
        has_axes = port is not None and len(port.get_partial_shape()) > 1
        return embedding_inputs(self._ports, layout["token_ids"]) | {
            "input_ids": layout["token_ids"],
            "position_ids": [places, *axes] if has_axes else axes[0],
            "parents": layout["parents"],
            "past_lens": layout["past_lengths"],
            "subsequence_begins": layout["token_begins"],
            "block_indices": layout["pages"],
            "block_indices_begins": layout["page_begins"],
            "max_context_len": max(places) + 1,
            "logit_rows": layout["picked"] or [0],  # not every kernel takes an empty tensor
        }
