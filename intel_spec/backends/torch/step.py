"""One pass of an unpatched transformers model over our own cache, as a static graph.

Whatever varies is a tensor, and no shape or branch depends on a value.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from intel_spec.backends.engine import check_exit
from intel_spec.backends.torch.shapes import ShapePlan

ATTENTION_KINDS = ("full_attention", "sliding_attention")


class _ForeignCache(Cache):  # type: ignore[misc]
    """Models call `update`, and nothing else matters. Its base differs between releases."""

    is_compileable = False  # or some models would size their masks by asking it

    def __init__(self) -> None:
        self.layers: list[Any] = []

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 0  # only ever used for positions and masks, which the model is given


class _Recorder(_ForeignCache):
    def __init__(self) -> None:
        super().__init__()
        self.states: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.states += [keys, values]
        return keys, values


class _View(_ForeignCache):
    def __init__(self, step: "Step", slots: Tensor, writes: Tensor, bucket: int) -> None:
        super().__init__()
        self._step, self._slots, self._writes, self._bucket = step, slots, writes, bucket

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._write(2 * layer_idx, keys), self._write(2 * layer_idx + 1, values)

    def _write(self, number: int, states: Tensor) -> Tensor:
        """[batch, head, width, size] in, [batch, head, bucket, size] out."""
        buffer: Tensor = getattr(self._step, f"cache_{number}")  # [slot * stride, head, size]
        # On the whole buffer, since HPU Graphs cannot capture a write into a view.
        buffer.index_copy_(0, self._writes, states.transpose(1, 2).flatten(0, 1).to(buffer.dtype))
        by_slot = buffer.view(-1, self._step.stride, *buffer.shape[1:])[:, : self._bucket]
        return by_slot.index_select(0, self._slots).transpose(1, 2)


class Step(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, plan: ShapePlan) -> None:
        super().__init__()
        self.model = model
        self.plan = plan
        self.dtype = model.dtype
        # Padding is written past a feed's end, where the next feed overwrites it.
        self.stride = plan.buckets[-1] + max(plan.chunk, *plan.widths)
        self.window = getattr(model.config, "sliding_window", None)
        self.has_layer_types = bool(getattr(model.config, "layer_types", None))
        for module in model.modules():
            # These branch on the largest position, and the context ends before the branch does.
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                module.rope_type = "default"

    @torch.no_grad()
    def allocate(self) -> None:
        """Learns each layer's cache shape from a pass over one token."""
        recorder, zero = _Recorder(), torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
        self._call(self.model.base_model, zero, zero, zero[0], recorder)
        for number, states in enumerate(recorder.states):
            shape = self.plan.batches[-1] * self.stride, states.shape[1], states.shape[3]
            self.register_buffer(f"cache_{number}", states.new_zeros(shape), persistent=False)

    def shortened(self, layers: int) -> "Step":
        """With only the model's first layers. Weights and cache are the same tensors."""
        depth = self.model.config.num_hidden_layers
        check_exit(layers, depth)

        def cut(module: Any) -> Any:
            if isinstance(module, torch.nn.ModuleList) and len(module) == depth:
                return module[:layers]
            twin = copy.copy(module)
            twin._modules = {name: child and cut(child) for name, child in module._modules.items()}
            return twin

        step: Step = cut(self)
        return step

    def forward(
        self, tokens: Tensor, starts: Tensor, slots: Tensor, cached: Tensor, has_logits: bool
    ) -> Sequence[Tensor]:
        """tokens is [batch, width], starts and slots are [batch], and cached is arange(bucket).

        Returns the logits, and [batch, width, 2] of each row's best column and its probability.
        """
        positions = starts[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        writes = (slots[:, None] * self.stride + positions).flatten()
        cache = _View(self, slots, writes, cached.shape[0])
        positions = positions.clamp(max=cached.shape[0] - 1)  # padding may pass the context's end
        if not has_logits:
            return [
                self._call(self.model.base_model, tokens, positions, cached, cache)[0][:, -1, :1]
            ]
        logits = self._call(self.model, tokens, positions, cached, cache).logits.float()
        best = logits.argmax(-1)
        confidence = (logits.amax(-1) - logits.logsumexp(-1)).exp()
        return [logits, torch.stack([best.float(), confidence], dim=-1)]

    def _call(
        self, module: Any, tokens: Tensor, positions: Tensor, cached: Tensor, cache: Cache
    ) -> Any:
        age = (positions[:, :, None] - cached)[:, None]  # [batch, 1, width, bucket]
        full = self._mask(age >= 0)
        sliding = self._mask((age >= 0) & (age < self.window)) if self.window else full
        mask = (
            dict(zip(ATTENTION_KINDS, (full, sliding), strict=True))
            if self.has_layer_types
            else sliding
        )
        return module(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=mask,
            past_key_values=cache,
            use_cache=True,
        )

    def _mask(self, seen: Tensor) -> Tensor:
        return (~seen).to(self.dtype) * torch.finfo(self.dtype).min
