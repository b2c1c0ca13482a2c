"""Runs a drafting head on a torch device, one sequence at a time, within planned shapes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from intel_spec.decoding.head_runner import Outcome, Rows, Stage
from intel_spec.decoding.runner import EncoderInput, Floats, HostLogits, Limits, Runner, Slot
from intel_spec.engines.base.engine import Engine
from intel_spec.engines.base.heads import HeadBase, visible
from intel_spec.engines.torch import gaudi
from intel_spec.engines.torch.cache import additive_mask
from intel_spec.engines.torch.checkpoints import dtype_of
from intel_spec.engines.torch.compiling import Compiler, choose_compiler
from intel_spec.engines.torch.heads.ops import Weights
from intel_spec.engines.torch.heads.stages import Stages, plain_attention
from intel_spec.engines.torch.loading import torch_device
from intel_spec.engines.torch.runner import StaticRunner
from intel_spec.engines.torch.shapes import ShapePlan, round_up
from intel_spec.errors import summarize
from intel_spec.hardware.profiles import TORCH
from intel_spec.models.heads.description import DraftHead
from intel_spec.models.readers.safetensors import check_shapes, tensor_shapes
from intel_spec.models.readers.tensors import damaged
from intel_spec.models.storage.bundle import HEAD_WEIGHTS, ModelFolder
from intel_spec.routing.route import Route

_NOTHING = np.zeros((0, 0), np.float32)


def load_static_head(
    route: Route, output_ids: Sequence[int] | None, target: Runner
) -> tuple["StaticHead", Engine]:
    assert isinstance(target, StaticRunner)
    assert route.head
    folder, head, device = route.folder, route.head, route.device
    weight_format = route.torch_format.replace("int4", "bf16")
    kind = torch_device(device), dtype_of(weight_format)
    held = _read_weights(folder)
    head = head.with_own(lambda module: f"{module}.weight" in held)
    check_shapes(str(folder.path), held, tensor_shapes(head))
    # A table serves from wherever it lies, so the head's own stays on the host.
    table = held.pop(f"{head.embedding.name}.weight", target.edges[0])
    output = held.pop(f"{head.output.name}.weight", target.edges[1])
    if output_ids:
        output = output.index_select(0, torch.tensor(output_ids, device=output.device))
    # A block may reach past the context's end.
    *buckets, context = target.plan.buckets
    plan = replace(target.plan, buckets=(*buckets, context + len(head.masks)))
    attend = gaudi.fused_attention() if device.kind == "hpu" else plain_attention
    weights = {name: each.to(*kind) for name, each in held.items()}
    stages = Stages(Weights(head, weights, output.to(*kind)), plan, attend)
    compiler = choose_compiler(device, route.options.torch_config.get("compile"))
    reason = f"PyTorch, {weight_format}, {compiler.name}"
    engine = Engine(TORCH, device.label, "stock", reason, compiler.cache)
    return StaticHead(head, stages, table, plan, compiler), engine


def _read_weights(folder: ModelFolder) -> dict[str, Any]:
    try:
        return load_file(folder.path / HEAD_WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise damaged(folder.path / HEAD_WEIGHTS, summarize(error)) from error


class StaticHead(HeadBase):
    """A drafting head in torch, within planned shapes."""

    def __init__(
        self, head: DraftHead, stages: Stages, table: Tensor, plan: ShapePlan, compiler: Compiler
    ) -> None:
        context = plan.buckets[-1] - len(head.masks)
        super().__init__(head, Limits(context, head.vocabulary, slots=plan.batches[-1]), plan.chunk)
        self._table, self._plan, self._compiler = table, plan, compiler
        self._device, self._dtype = stages.weights.device, stages.weights.dtype
        self._widths = (*plan.widths, plan.chunk)
        self._free = list(reversed(range(plan.batches[-1])))
        self._functions = {
            each.__name__: compiler.whole(compiler.region(each))
            for each in (stages.remember, stages.advance, stages.follow)
        }

    def open(self, encoder_input: EncoderInput | None = None) -> Slot:
        return self._free.pop()

    def release(self, slot: Slot) -> None:
        self._free.append(slot)

    def warm_up(self) -> None:
        head, slot = self.head, self.open()

        def blank(count: int, width: int) -> Floats:
            return np.zeros((count, width), np.float32)

        for bucket in self._plan.buckets:
            for width in self._widths:
                rows = Rows(slot, 0, 0, [0], blank(1, head.state_width), 0)
                self._pass("read", rows, width, bucket)
            state = blank(1, head.carried_width) if head.joint else None
            rows = Rows(slot, 0, 0, [0, *head.masks], state, head.block_guesses)
            self._pass("step", rows, len(rows.tokens), bucket)
        if head.follower:
            self._follow(Rows(slot, 0, 0, [0], blank(1, head.width)))
        self.release(slot)

    def _run(self, stage: Stage, parts: Sequence[Rows]) -> list[Outcome]:
        return [self._follow(p) if stage == "follow" else self._take(stage, p) for p in parts]

    def _take(self, stage: Stage, part: Rows) -> Outcome:
        count = len(part.tokens)
        width = round_up(count, self._widths) if stage == "read" else count
        self.counters.padded_tokens += width - count
        is_apart = stage == "step" and self.head.manner == "assistant"
        bucket = round_up(part.place + count * (not is_apart), self._plan.buckets)
        return self._pass(stage, part, width, bucket)

    def _pass(self, stage: Stage, part: Rows, width: int, bucket: int) -> Outcome:
        """Padding repeats the last row past the part's end."""
        head, count = self.head, len(part.tokens)
        taken = np.arange(width).clip(max=count - 1)
        writes = part.slot * self._plan.stride + part.place + np.arange(width)
        where = list(map(self._ids, (part.position + taken, [part.slot], writes)))
        states = None if part.states is None else self._floats(part.states[taken])
        if stage == "read" and head.manner != "chain":
            self._call("remember", width, states, *where)
            return Outcome(HostLogits(_NOTHING), _NOTHING)
        tokens = torch.tensor(np.array(part.tokens)[taken], device=self._table.device)
        embeddings = self._table.index_select(0, tokens).to(self._device, self._dtype)
        seen = (
            visible(mixer, part.place, count, np.arange(bucket))[taken][None]
            for mixer in head.attentions.values()
        )
        masks = [additive_mask(each, self._dtype, self._device) for each in seen]
        scored = self._ids(range(count - max(1, part.scored), count))
        inputs = embeddings, states, stage == "read", *where, masks, scored
        logits, carried = self._call("advance", (stage, width, bucket, len(scored)), *inputs)
        return Outcome(HostLogits(logits[: part.scored]), carried[: part.scored])

    def _follow(self, part: Rows) -> Outcome:
        bias, chance = self._call("follow", 1, self._ids(part.tokens), self._floats(part.states))
        return Outcome(HostLogits(bias), chance)

    def _call(self, name: str, shape: object, *inputs: Any) -> list[Floats]:
        with self._compiler.counting(self.counters), self._compiler.running((name, shape)):
            outputs = self._functions[name](*inputs)
        return [each.to("cpu", copy=True).numpy() for each in outputs]

    def _ids(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)

    def _floats(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=self._dtype).to(self._device)
