"""The decoder on native kernels: the paged runner, with a second cache for cross-attention."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as opset

from intel_spec.decoding.runner import EncoderInput, Feed, Limits, Slot
from intel_spec.engines.openvino.paged.caches import HostMemory, PagedCache
from intel_spec.engines.openvino.paged.runner import GraphRunner
from intel_spec.engines.openvino.seq2seq.encoder import Encoder
from intel_spec.engines.openvino.seq2seq.graph import Decoder
from intel_spec.kernels import coverage
from intel_spec.kernels.arithmetic import PAGE_TOKENS
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.library import load_library
from intel_spec.kernels.ops import AttentionShape, Ops
from intel_spec.kernels.rewrite import Rewrite, read_matrices, replace_products

logger = logging.getLogger(__name__)

_SOURCE = "_cache_source."
_OWN_LAYOUT = ("past_lens", "block_indices", "block_indices_begins")
_SOURCE_LAYOUT = tuple(f"source_{name}" for name in _OWN_LAYOUT)


def build_native(decoder: Decoder, instruction_set: str | None) -> tuple[ov.Model, Rewrite]:
    library = load_library()
    matrices = read_matrices(decoder.model)
    ops, biases = (
        Ops(library, instruction_set or library.instruction_sets[0]),
        decoder.distance_biases(),
    )
    rewrite = Rewrite(ops.instruction_set)
    names = (*_OWN_LAYOUT, *_SOURCE_LAYOUT, "subsequence_begins", "parents")
    layout = {name: decoder.add_input(name, [-1], ov.Type.i32) for name in names}

    def attend(layer: int, scale: float, tensors: Sequence[ov.Output]) -> ov.Output:
        is_cross = len(tensors) == 1
        shape = AttentionShape(decoder.heads, decoder.heads, decoder.head_size, 0, scale, is_cross)
        if biases is not None and not is_cross:
            shape = replace(shape, distance_biases=biases.flatten().tolist())
        marker = _SOURCE if is_cross else "_cache."
        rewrite.caches[pair := (f"key{marker}{layer}", f"value{marker}{layer}")] = shape
        sizes = zip(pair, shape.page_bytes(), strict=True)
        caches = [decoder.add_input(name, [-1, size], ov.Type.u8) for name, size in sizes]
        lengths, *pages = (layout[name] for name in (_SOURCE_LAYOUT if is_cross else _OWN_LAYOUT))
        inputs = [*caches, lengths, layout["subsequence_begins"], *pages, layout["parents"]]
        return ops.attention([*inputs, *[*tensors, *tensors, *tensors][:3]], shape).output(0)

    model = decoder.rebuild(attend)
    coverage.check_operations(model)
    replace_products(model, ops, matrices, rewrite)
    model.validate_nodes_and_infer_types()
    return model, rewrite


def with_native_products(model: ov.Model, instruction_set: str) -> ov.Model:
    """For an encoder, whose attention stays OpenVINO's."""
    try:
        matrices = read_matrices(model)
    except NotCoveredError as error:
        logger.warning("The encoder runs on stock kernels, since %s.", error)
        return model
    replace_products(
        model, Ops(load_library(), instruction_set), matrices, Rewrite(instruction_set)
    )
    model.validate_nodes_and_infer_types()
    return model


class NativeSeq2SeqRunner(GraphRunner):
    """The decoder of Whisper or T5 on the native kernels."""

    def __init__(
        self, compiled: ov.CompiledModel, limits: Limits, rewrite: Rewrite, encoder: Encoder
    ) -> None:
        memory = HostMemory()
        super().__init__(
            compiled, limits, PagedCache(compiled, PAGE_TOKENS, memory, rewrite.caches)
        )
        self._encoder = encoder
        self._source_cache = PagedCache(compiled, PAGE_TOKENS, memory, rewrite.caches, _SOURCE)
        self._source_cache.bind(compiled, self._request)
        self._source_pages = self._source_cache.pages
        self._sources: dict[Slot, tuple[Slot, int]] = {}  # a slot of the second cache, and a length
        self._latest: tuple[EncoderInput | None, Slot, int] | None = None

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        """The latest input stays, for language detection, samples and second tries."""
        if not self._latest or self._latest[0] is not encoder_input:
            stale, self._latest = self._latest, None
            if stale:
                self._source_pages.release(stale[1])
            self._latest = encoder_input, *self._write_source(encoder_input)
        return self._attach(super().open(), *self._latest[1:])

    def fork(self, slot: Slot, length: int) -> Slot:
        return self._attach(super().fork(slot, length), *self._sources[slot])

    def release(self, slot: Slot) -> None:
        super().release(slot)
        self._source_pages.release(self._sources.pop(slot)[0])

    def warm_up(self) -> None:
        self._encoder.compile()

    def _attach(self, slot: Slot, source: Slot, length: int) -> Slot:
        self._sources[slot] = self._source_pages.fork(source, length), length
        return slot

    @functools.cached_property
    def _halve(self) -> ov.CompiledModel:
        """Turns float32 into float16, which NumPy does several times more slowly."""
        floats = opset.parameter([-1, -1, -1], ov.Type.f32)
        model = ov.Model([opset.convert(floats, ov.Type.f16)], [floats])
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": "1"}
        return ov.Core().compile_model(model, "CPU", config)

    def _write_source(self, encoder_input: EncoderInput | None) -> tuple[Slot, int]:
        states, cache = self._encoder.keys_and_values(encoder_input), self._source_cache
        slot, length = self._source_pages.open(), states[0].shape[1]
        self._source_pages.prepare_write(slot, 0, length)
        views = [
            view
            for names, shape in cache.layouts.items()
            for view in shape.views(*map(cache.tensors.get, names))
        ]
        for view, heads in zip(views, states, strict=True):
            halves = self._halve(heads, share_inputs=True, share_outputs=True)[0]
            padded = np.pad(halves, ((0, 0), (0, -length % PAGE_TOKENS), (0, 0)))
            by_page = padded.reshape(len(heads), -1, PAGE_TOKENS, heads.shape[2])
            view[self._source_pages[slot]] = by_page.transpose(1, 2, 0, 3)
        return slot, length

    def _describe(self, pieces: Sequence[Feed]) -> dict[str, Any]:
        lengths, pages, begins = [], [], [0]
        for source, length in (self._sources[piece.slot] for piece in pieces):
            lengths.append(length)
            pages += self._source_pages[source]
            begins.append(len(pages))
        layout = zip(_SOURCE_LAYOUT, (lengths, pages, begins), strict=True)
        return super()._describe(pieces) | dict(layout)
