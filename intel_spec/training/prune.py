"""Depth pruning by angular distance (Gromov et al., 2024)."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from intel_spec.training.inference import answer_logits, decoder_layers, in_float32
from intel_spec.training.samples import Sample

# Config entries that count leading layers, and those that list layers by index.
_LEADING_COUNTS = ("max_window_layers", "first_k_dense_replace")
_INDEX_LISTS = ("mlp_only_layers",)


def angular_distances(model: PreTrainedModel, samples: Sequence[Sample]) -> torch.Tensor:
    """[i, j]: the mean angle, over pi, between the inputs of layers i and j on the answers.

    The last index stands for the last layer's output, before the final norm.
    """
    layers = decoder_layers(model)
    states: list[torch.Tensor] = []

    def keep(layer: torch.nn.Module, inputs: Any, output: Any) -> None:
        if layer is layers[0]:
            states.append(inputs[0][0])
        states.append(_hidden(output)[0])

    angles = []
    with contextlib.ExitStack() as stack, in_float32(model):
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(keep))
        for sample in samples:
            answer_logits(model, sample)
            # [token, depth, hidden]
            directions = torch.stack(states, dim=1)[-sample.answer_length :]
            directions = torch.nn.functional.normalize(directions, dim=-1)
            angles.append((directions @ directions.mT).clamp(-1, 1).arccos())
            states.clear()
    return torch.cat(angles).mean(dim=0) / math.pi


def closest_block(distances: torch.Tensor, count: int) -> list[int]:
    start = int(distances.diagonal(count).argmin())
    return list(range(start, start + count))


@contextlib.contextmanager
def skipping(model: PreTrainedModel, dropped: Collection[int]) -> Iterator[None]:
    """The model computes what it would without these layers."""

    def pass_through(_: torch.nn.Module, inputs: Any, output: Any) -> Any:
        return (inputs[0], *output[1:]) if isinstance(output, tuple) else inputs[0]

    layers = decoder_layers(model)
    with contextlib.ExitStack() as stack:
        for index in dropped:
            stack.enter_context(layers[index].register_forward_hook(pass_through))
        yield


def drop_layers(model: PreTrainedModel, dropped: Collection[int]) -> None:
    layers, config = decoder_layers(model), model.config
    depth = len(layers)
    kept = [index for index in range(depth) if index not in dropped]
    for index in sorted(dropped, reverse=True):
        del layers[index]
    for new, (old, layer) in enumerate(zip(kept, layers, strict=True)):
        _renumber(layer, old, new, config)

    for name, value in list(vars(config).items()):
        if name in _LEADING_COUNTS and isinstance(value, int):
            setattr(config, name, sum(index < value for index in kept))
        elif name in _INDEX_LISTS and value:
            setattr(config, name, [kept.index(index) for index in value if index in kept])
        elif isinstance(value, list | tuple) and len(value) == depth and "token" not in name:
            setattr(config, name, [value[index] for index in kept])
    config.num_hidden_layers = len(kept)


@torch.no_grad()
def _renumber(layer: Any, old: int, new: int, config: Any) -> None:
    for module in layer.modules():
        if hasattr(module, "layer_idx"):
            module.layer_idx = new
    # Some GPT-2 models divide attention scores by the layer's number. The queries make up for it.
    if getattr(config, "scale_attn_by_inverse_layer_idx", False):
        for weight in layer.attn.c_attn.parameters():
            weight[..., : config.hidden_size] *= (new + 1) / (old + 1)


def _hidden(output: Any) -> torch.Tensor:
    hidden: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return hidden
