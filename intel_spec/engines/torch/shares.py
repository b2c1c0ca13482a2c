"""Keeps one rank's share of a model, by the tensor-parallel plan that transformers gives for it.

transformers' own hooks differ between its releases, and sum with calls that Gaudi's bridge bars
from a compiled graph. So only the plan is its.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from intel_spec.errors import UsageError

# Under the names of transformers 5 and of 4.55.
_COLUMNS, _ROWS = ("colwise",), ("rowwise",)
_GATHERED_COLUMNS = ("colwise_gather_output", "colwise_rep")
_ROWS_OF_WHOLE_INPUTS = ("rowwise_split_input", "rowwise_rep")
_UNTOUCHED = ("replicated_with_grad_allreduce", "embedding_rowwise")
_STYLES = (*_COLUMNS, *_ROWS, *_GATHERED_COLUMNS, *_ROWS_OF_WHOLE_INPUTS, *_UNTOUCHED)


@dataclass(frozen=True)
class Rank:
    """One process's place among those that share a model."""

    number: int
    count: int
    add_up: Callable[[Tensor], Tensor]  # gives the sum over all the ranks

    def share(self, size: int) -> range:
        return range(size * self.number // self.count, size * (self.number + 1) // self.count)


def check_plan(config: Any, count: int, name: str) -> None:
    styles = set((getattr(config, "base_model_tp_plan", None) or {}).values())
    if not styles or styles - set(_STYLES):
        raise UsageError(
            f"{name} cannot be sharded, since transformers has no plan of plain rows and columns "
            f"for {config.model_type}. Drop tensor_parallel, or use a model such as Llama or Qwen."
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % count:
        fitting = ", ".join(str(each) for each in range(1, heads + 1) if heads % each == 0)
        raise UsageError(
            f"tensor_parallel is {count}, which does not divide the {heads} key-value heads of "
            f"{name}. Use one of {fitting}."
        )


def keep_share(model: Any, rank: Rank) -> None:
    """In place. Afterwards nothing refers to the checkpoint's mapped files."""
    trunk, plan = model.base_model, model.config.base_model_tp_plan
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied, whole = table.weight is head.weight, set(model.parameters())
    for name, module in list(trunk.named_modules()):
        style = plan.get(re.sub(r"\.\d+\.", ".*.", name))
        if style in _COLUMNS:
            _keep_rows(module, rank.share(len(module.weight)))
        elif style in _GATHERED_COLUMNS:
            trunk.set_submodule(name, _Gathered(module, rank))
        elif style in _ROWS + _ROWS_OF_WHOLE_INPUTS:
            trunk.set_submodule(name, _Summed(module, rank, cuts=style not in _ROWS))
    model.set_input_embeddings(_Embeddings(table, rank))
    model.set_output_embeddings(_Gathered(head, rank))
    if is_tied:
        head.weight = table.weight
    for weight in whole.intersection(model.parameters()):
        weight.data = weight.data.clone()


def _copy(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.clone(memory_format=torch.contiguous_format), requires_grad=False)


def _keep_rows(module: Any, rows: range) -> None:
    for name, weight in list(module.named_parameters()):
        setattr(module, name, _copy(weight[rows.start : rows.stop]))
    module.out_features = len(rows)


class _Gathered(nn.Module):
    """Each rank computes some outputs. With zeros for the rest, a sum puts them together."""

    def __init__(self, inner: Any, rank: Rank) -> None:
        super().__init__()
        rows = rank.share(size := len(inner.weight))
        _keep_rows(inner, rows)
        self.inner, self._rank, self._padding = inner, rank, (rows.start, size - rows.stop)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._rank.add_up(nn.functional.pad(self.inner(inputs), self._padding))


class _Summed(nn.Module):
    """Each rank takes some inputs, which it `cuts` out if it is given all."""

    def __init__(self, inner: Any, rank: Rank, cuts: bool) -> None:
        super().__init__()
        columns = rank.share(inner.in_features)
        inner.weight = _copy(inner.weight[:, columns.start : columns.stop])
        inner.in_features, inner.bias = len(columns), None if rank.number else inner.bias
        self.inner, self._rank = inner, rank
        self._first, self._count = columns.start * cuts, len(columns)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._rank.add_up(self.inner(inputs.narrow(-1, self._first, self._count)))


class _Embeddings(nn.Module):
    """Each rank holds the rows of some tokens."""

    def __init__(self, inner: Any, rank: Rank) -> None:
        super().__init__()
        rows = rank.share(len(inner.weight))
        inner.weight, inner.padding_idx = _copy(inner.weight[rows.start : rows.stop]), None
        self.inner, self._rank, self._first, self._count = inner, rank, rows.start, len(rows)

    def forward(self, tokens: Tensor) -> Tensor:
        own = (tokens - self._first).clamp(0, self._count - 1)
        return self._rank.add_up(self.inner(own) * (own + self._first == tokens)[..., None])
