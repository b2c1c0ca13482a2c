"""One pass of an unpatched transformers model over our own cache, in static shapes.

Whatever varies is a tensor, and no shape or branch depends on a value.
"""

import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from intel_spec.engines.torch.cache import ForeignCache, LayerCache, Recorder, Window, move_rows
from intel_spec.engines.torch.compiling import Compiler, Function
from intel_spec.engines.torch.shapes import ShapePlan
from intel_spec.models.layers.description import Tap

ATTENTION_KINDS = ("full_attention", "sliding_attention")


class _Pass(ForeignCache):
    """Goes through the model in place of a cache. Each layer gets its own part instead."""

    def __init__(self, window: Window) -> None:
        super().__init__()
        self.window = window
        self.states: dict[Tap, Tensor] = {}


class Step:
    """One pass of a transformers model over our cache, in regions that compile apart."""

    def __init__(self, model: PreTrainedModel, plan: ShapePlan, taps: Sequence[Tap] = ()) -> None:
        """It takes the model over, which can then run only through it."""
        self.model, self.plan, self.taps = model, plan, taps
        self.dtype, self.device = model.dtype, model.device
        self.window = getattr(model.config, "sliding_window", None)
        self.depth = model.config.num_hidden_layers
        names = inspect.signature(model.forward).parameters  # newer releases have renamed it
        self._cache_name = "cache" if "cache" in names else "past_key_values"
        self._has_layer_types = bool(getattr(model.config, "layer_types", None))
        for module in model.modules():
            # These branch on the largest position, and the context ends before the branch does.
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                module.rope_type = "default"
        self._buffers = self._allocate()
        self._pick, self._move = _pick, move_rows
        self._trunk, stack = next(
            (parent, child)
            for parent in model.modules()
            for child in parent.children()
            if self._is_stack(child)
        )
        self._layers: list[Function] = [layer.forward for layer in stack]
        for number, layer in enumerate(stack):
            layer.forward = functools.partial(self._run_layer, number)
        if (normed := Tap(self.depth - 1, "normed")) in taps:
            self._trunk.register_forward_hook(
                lambda _, __, given, out: given[self._cache_name].states.update({normed: out[0]}),
                with_kwargs=True,
            )

    def compile_regions(self, compiler: Compiler) -> None:
        """Only the layers depend on the bucket. The model's own loop stays in Python."""
        self._layers = list(map(compiler.region, self._layers))
        self._pick, self._move = compiler.region(_pick), compiler.region(move_rows)
        for module in *self._trunk.children(), self.model.get_output_embeddings():
            if not isinstance(module, torch.nn.ModuleList | torch.nn.Dropout):
                module.forward = compiler.region(module.forward)

    def shortened(self, layers: int) -> "Step":
        """With only the model's first layers. Weights and cache are the same tensors."""

        def cut(module: Any) -> Any:
            if self._is_stack(module):
                return module[:layers]
            twin = copy.copy(module)
            twin._modules = {name: child and cut(child) for name, child in module._modules.items()}
            return twin

        step = copy.copy(self)
        step.model, step.taps = cut(self.model), ()
        return step

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        writes: Tensor,
        masks: Sequence[Tensor],
        has_logits: bool,
    ) -> list[Tensor]:
        """`masks` are the whole one and, if the model has a window, that of the window.

        Gives the logits with each row's pick, or else one number. Any taps come after those.
        """
        cache = _Pass(Window(slots, writes, self.plan.stride, masks[0].shape[-1]))
        if has_logits:
            outputs = self._pick(self._call(self.model, tokens, positions, masks, cache).logits)
        else:
            hidden = self._call(self.model.base_model, tokens, positions, masks, cache)[0]
            outputs = [hidden[:, -1, :1]]
        tapped = [self._tapped(tap, cache).view(*tokens.shape, -1) for tap in self.taps]
        return outputs + ([torch.cat(tapped, -1).float()] if tapped else [])

    def move(self, sources: Tensor, destinations: Tensor) -> list[Tensor]:
        """Copies some rows of every layer's cache."""
        for buffers in self._buffers.values():
            self._move(buffers, sources, destinations)
        return []

    @torch.no_grad()
    def _allocate(self) -> dict[int, tuple[Tensor, ...]]:
        """Learns each layer's cache shape from a pass over one token."""
        recorder, zero = Recorder(), torch.zeros(1, 1, dtype=torch.long, device=self.device)
        mask = zero.to(self.dtype)[None, None]
        self._call(self.model.base_model, zero, zero, [mask], recorder)
        rows = self.plan.batches[-1] * self.plan.stride
        return {
            number: tuple(each.new_zeros(rows, each.shape[1], each.shape[3]) for each in states)
            for number, states in recorder.states.items()
        }

    def _is_stack(self, module: torch.nn.Module) -> bool:
        return isinstance(module, torch.nn.ModuleList) and len(module) == self.depth

    def _call(
        self, module: Any, tokens: Tensor, positions: Tensor, masks: Sequence[Tensor], cache: Cache
    ) -> Any:
        by_kind = dict(zip(ATTENTION_KINDS, (masks[0], masks[-1]), strict=True))
        return module(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=by_kind if self._has_layer_types else masks[-1],
            use_cache=True,
            **{self._cache_name: cache},
        )

    def _run_layer(self, number: int, /, *arguments: Any, **keywords: Any) -> Any:
        whole = next(each for each in (*arguments, *keywords.values()) if isinstance(each, _Pass))
        own = LayerCache(whole.window, self._buffers.get(number, ()))
        output = self._layers[number](
            *(own if each is whole else each for each in arguments),
            **{name: own if each is whole else each for name, each in keywords.items()},
        )
        if Tap(number) in self.taps:
            whole.states[Tap(number)] = output[0] if isinstance(output, tuple) else output
        return output

    def _tapped(self, tap: Tap, cache: _Pass) -> Tensor:
        if tap in cache.states:
            return cache.states[tap]
        return self._buffers[tap.block][tap.part == "values"].index_select(0, cache.window.writes)


def _pick(logits: Tensor) -> list[Tensor]:
    """Adds [batch, width, 2] of each row's best column and its probability."""
    logits = logits.float()
    confidence = (logits.amax(-1) - logits.logsumexp(-1)).exp()
    return [logits, torch.stack([logits.argmax(-1).float(), confidence], dim=-1)]
