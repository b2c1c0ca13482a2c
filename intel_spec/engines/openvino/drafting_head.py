"""Runs a drafting head on OpenVINO, piece by piece, with its keys and values on the host.

Its graph has up to five pieces that share no node, and each port's name begins with its piece's.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as opset

from intel_spec.decoding.head_runner import Outcome, Rows, Stage
from intel_spec.decoding.runner import EncoderInput, Floats, HostLogits, Limits, Slot
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.base.heads import HeadBase, visible
from intel_spec.engines.openvino.config import plugin_config
from intel_spec.engines.openvino.graphs import compile_model, read_decoder, read_graph
from intel_spec.engines.openvino.output_head import find_head, trim_head
from intel_spec.kernels.ops import named_input
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.layers.attention import Attention
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.routing.route import Route

_HIDDEN = np.finfo(np.float16).min  # a masked score stays finite on a GPU too
_KINDS = "keys", "values"


def load_graph_head(route: Route, output_ids: Sequence[int] | None) -> tuple["GraphHead", Engine]:
    assert route.head
    assert route.lender
    folder, head, device, target = route.folder, route.head, route.device, route.lender.folder
    core, (config, users) = ov.Core(), plugin_config(device, route.options)
    pieces = _cut_into_pieces(read_graph(core, folder.graph))
    if not pieces.keys() >= {"embed", "score"}:
        pieces = _borrow_pieces(read_decoder(core, target, None)[0], target, head) | pieces
    if output_ids:
        pieces["score"].output(0).set_names({"logits"})
        trim_head(pieces["score"], output_ids, folder)
        pieces["score"].validate_nodes_and_infer_types()
    requests = {
        name: compile_model(core, piece, device.openvino_name, config, users).create_infer_request()
        for name, piece in pieces.items()
    }
    limits = Limits(target.context, head.vocabulary, slots=route.options.max_batch)
    engine = Engine("openvino", device.label, "stock", route.stock_reason())
    return GraphHead(requests, head, limits), engine


def _cut_into_pieces(model: ov.Model) -> dict[str, ov.Model]:
    def within(ports: Any, piece: str) -> list[ov.Node]:
        return [port.get_node() for port in ports if port.get_any_name().startswith(f"{piece}/")]

    names = {port.get_any_name().partition("/")[0] for port in model.inputs}
    return {
        name: ov.Model(within(model.outputs, name), within(model.inputs, name)) for name in names
    }


def _borrow_pieces(model: ov.Model, folder: ModelFolder, head: DraftHead) -> dict[str, ov.Model]:
    """Their weights are the target's own constants."""
    sources = (
        node.input_value(0) for node in model.get_ordered_ops() if node.get_type_name() == "Gather"
    )
    table = next(
        each
        for each in sources
        if each.get_partial_shape() == ov.PartialShape(head.embedding.shape)
    )
    output = find_head(model, folder).input_value(1)
    ids = named_input("embed/ids", [1, -1], ov.Type.i64)
    normed = named_input("score/normed", [1, -1, output.get_shape()[-1]], ov.Type.f32)
    return {
        "embed": ov.Model([opset.convert(opset.gather(table, ids, 0), ov.Type.f32)], [ids]),
        "score": ov.Model([opset.matmul(normed, output, False, True)], [normed]),
    }


class GraphHead(HeadBase):
    """A drafting head as OpenVINO's compiled pieces."""

    def __init__(
        self, requests: dict[str, ov.InferRequest], head: DraftHead, limits: Limits
    ) -> None:
        self._owners = {n: m for n, m in head.attentions.items() if m.source is None}
        token_bytes = sum(4 * len(_KINDS) * each.key.outputs for each in self._owners.values())
        super().__init__(head, replace(limits, forks=True, token_bytes=token_bytes))
        self._requests, self._slots = requests, itertools.count()
        # Each is [1, head, token, element], after a first token that no one sees, since not every
        # plugin takes an empty tensor. None is ever written to, so forks share them.
        self._caches: dict[Slot, dict[str, Floats]] = {}

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        self._caches[slot := next(self._slots)] = {
            f"{kind}.{number}": np.zeros((1, mixer.kv_heads, 1, mixer.head_size), np.float32)
            for number, mixer in self._owners.items()
            for kind in _KINDS
        }
        return slot

    def fork(self, slot: Slot, length: int) -> Slot:
        self._caches[child := next(self._slots)] = self._caches[slot]
        return child

    def release(self, slot: Slot) -> None:
        del self._caches[slot]

    def _run(self, stage: Stage, parts: Sequence[Rows]) -> list[Outcome]:
        return [self._follow(p) if stage == "follow" else self._pass(stage, p) for p in parts]

    def _follow(self, part: Rows) -> Outcome:
        bias, *confidence = self._infer("follow", ids=[part.tokens], normed=[part.states]).values()
        return Outcome(HostLogits(bias[0]), confidence[0][0] if confidence else bias[0, :0])

    def _pass(self, stage: Stage, part: Rows) -> Outcome:
        head, count = self.head, len(part.tokens)
        cached = {
            name: each[:, :, : 1 + part.place] for name, each in self._caches[part.slot].items()
        }
        states = np.zeros((count, head.width), np.float32) if part.states is None else part.states
        if stage == "read" and head.manner == "assistant":
            return self._remember(part, cached, self._tapped_keys(states))
        if stage == "read" and head.digest:
            [[states]] = self._infer("digest", states=[states]).values()
        [embeddings] = self._infer("embed", ids=[part.tokens]).values()
        results = self._infer(
            "body",
            embeddings=embeddings,
            states=states[None],
            is_context=[stage == "read"],
            positions=[range(part.position, part.position + count)],
            **{f"mask.{n}": _mask(m, part.place, count) for n, m in head.attentions.items()},
            **cached,
        )
        return self._remember(part, cached, results)

    def _tapped_keys(self, states: Floats) -> dict[str, Floats]:
        found: dict[str, Floats] = {}
        for layer, start in self.head.tapped_keys():
            both = states[:, start : start + 2 * layer.key.outputs]
            heads = both.reshape(1, -1, 2, layer.kv_heads, layer.head_size).transpose(2, 0, 3, 1, 4)
            names = (f"new_{kind}.{self.head.numbers[layer]}" for kind in _KINDS)
            found |= dict(zip(names, heads, strict=True))
        return found

    def _remember(
        self, part: Rows, cached: dict[str, Floats], results: dict[str, Floats]
    ) -> Outcome:
        """Caches the new keys and values among the results, and scores the last rows."""
        self._caches[part.slot] = {
            name: np.concatenate([old, results.get(f"new_{name}", old[:, :, :0])], axis=2)
            for name, old in cached.items()
        }
        if not part.scored:
            nothing = np.zeros((0, 0), np.float32)
            return Outcome(HostLogits(nothing), nothing)
        [[logits]] = self._infer("score", normed=results["normed"][:, -part.scored :]).values()
        logits, cap = logits * np.float32(self.head.logit_scale), self.head.logit_cap
        capped = cap * np.tanh(logits / cap) if cap else logits
        return Outcome(
            HostLogits(capped), results.get("carried", results["normed"])[0, -part.scored :]
        )

    def _infer(self, piece: str, **inputs: Any) -> dict[str, Floats]:
        request = self._requests[piece]
        given = {
            port: np.ascontiguousarray(
                inputs[_short_name(port)], port.get_element_type().to_dtype()
            )
            for port in request.model_inputs
        }
        return {_short_name(port): values for port, values in request.infer(given).items()}


def _short_name(port: Any) -> str:
    return str(min(port.get_names(), default="")).rpartition("/")[2]


def _mask(mixer: Attention, cached: int, count: int) -> Floats:
    """Gives [1, 1, token, cached and new token]."""
    seen = visible(mixer, cached, count, np.arange(-1, cached + count * (mixer.mask != "cache")))
    return np.where(seen, 0, _HIDDEN).astype(np.float32)[None, None]
