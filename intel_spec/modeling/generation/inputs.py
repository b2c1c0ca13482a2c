"""From the tensors that callers pass to lists of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from intel_spec.decoding.scopes import Scope
from intel_spec.errors import UsageError
from intel_spec.options import as_builtin


@dataclass(frozen=True)
class Batch:
    """A batch holds the rows that the decoder starts from."""

    ids: torch.Tensor  # [row, position], padded
    mask: torch.Tensor
    scopes: Sequence[Scope | None]
    encoder_ids: torch.Tensor | None = None

    @classmethod
    def of(
        cls,
        ids: torch.Tensor,
        attention_mask: Any,
        scopes: Sequence[Scope | None],
        encoder_ids: torch.Tensor | None = None,
    ) -> "Batch":
        return cls(ids, as_mask(attention_mask, ids), scopes, encoder_ids)

    @property
    def width(self) -> int:
        return int(self.ids.shape[1])

    @property
    def source(self) -> torch.Tensor:
        """What the `encoder_` penalties look at."""
        return self.ids if self.encoder_ids is None else self.encoder_ids

    def prompts(self) -> list[list[int]]:
        return [row[kept].tolist() for row, kept in zip(self.ids, self.mask, strict=True)]

    def repeated(self, times: int) -> "Batch":
        rows = torch.arange(len(self.ids)).repeat_interleave(times)
        encoder_ids = None if self.encoder_ids is None else self.encoder_ids[rows]
        scopes = [self.scopes[row] for row in rows.tolist()]
        return Batch(self.ids[rows], self.mask[rows], scopes, encoder_ids)


def as_id_matrix(name: str, value: Any) -> torch.Tensor:
    wanted = f"{name} must be integers shaped [batch, length]. Pass what the tokenizer returns."
    try:
        matrix = torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(wanted) from None
    if not matrix.numel():
        raise UsageError("The prompt is empty. Give at least one token.")
    if matrix.ndim != 2 or matrix.is_floating_point():
        raise UsageError(wanted)
    return matrix.long()


def as_mask(attention_mask: Any, ids: torch.Tensor) -> torch.Tensor:
    if attention_mask is None:
        return torch.ones_like(ids, dtype=torch.bool)
    if torch.is_tensor(attention_mask):  # which people often make with torch.ones
        attention_mask = attention_mask.bool()
    mask = as_id_matrix("attention_mask", attention_mask).bool()
    if mask.shape != ids.shape:
        raise UsageError("attention_mask and input_ids differ in shape. Pass the tokenizer's pair.")
    return mask


def as_token_list(name: str, value: Any, vocabulary: int) -> list[int]:
    """One sequence of ids, with or without a batch axis."""
    tokens = [] if value is None else as_builtin(value)
    if isinstance(tokens, list | tuple) and len(tokens) == 1 and isinstance(tokens[0], list):
        tokens = tokens[0]
    if not isinstance(tokens, list | tuple) or not all(
        type(token) is int and 0 <= token < vocabulary for token in tokens
    ):
        raise UsageError(f"{name} must be text, or one sequence of token ids below {vocabulary}.")
    return list(tokens)


def check_implied(keywords: dict[str, Any], mask: torch.Tensor) -> None:
    """Takes out the model inputs that only say what the runners assume anyway."""
    if (types := keywords.pop("token_type_ids", None)) is not None and torch.as_tensor(types).any():
        raise UsageError("token_type_ids other than 0 are not supported. Drop them.")
    if keywords.pop("inputs_embeds", None) is not None:
        raise UsageError("inputs_embeds is not supported. Pass input_ids.")
    if (given := keywords.pop("position_ids", None)) is not None:
        positions = as_id_matrix("position_ids", given)
        last = slice(-positions.shape[1], None)
        if ((positions != (mask.cumsum(1) - 1)[:, last]) & mask[:, last]).any():
            raise UsageError("position_ids must count each row's own tokens from 0. Drop them.")
