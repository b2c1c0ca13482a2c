"""What `generate` returns and streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils import ModelOutput

from intel_spec.decoding.generation import Generation
from intel_spec.decoding.stats import Stats


@dataclass
class SpeculativeOutput(ModelOutput):  # type: ignore[misc]
    sequences: torch.Tensor
    stats: Stats | None = None
    finish_reasons: list[str] | None = None  # for each row, "stop" or "length"
    scores: tuple[torch.Tensor, ...] | None = None
    logits: tuple[torch.Tensor, ...] | None = None
    sequences_scores: torch.Tensor | None = None
    beam_indices: torch.Tensor | None = None
    past_key_values: None = None  # prefixes are reused without it


class Columns:
    """The new tokens, a position at a time. A row that has finished is padded."""

    def __init__(self, pad: int, streamer: Any) -> None:
        self.done: list[list[int]] = []
        self._pad, self._streamer = pad, streamer

    def catch_up(self, generations: Sequence[Generation]) -> None:
        running = [each.stats.new_tokens for each in generations if not each.finish_reason]
        ready = min(running or [max(each.stats.new_tokens for each in generations)])
        for index in range(len(self.done), ready):
            self.done.append([self._token(each, index) for each in generations])
            if self._streamer:
                self._streamer.put(torch.tensor(self.done[-1]))

    def after(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.cat([ids, torch.tensor(self.done).T], dim=1)

    def _token(self, generation: Generation, index: int) -> int:
        if index >= generation.stats.new_tokens:
            return self._pad
        return generation.tokens[generation.stats.prompt_tokens + index]


def join_rows(groups: Sequence[list[torch.Tensor] | None]) -> tuple[torch.Tensor, ...] | None:
    """One [row, vocabulary] for each position. Past its end, a row holds zeros."""
    present = [group for group in groups if group]
    if not present:
        return None
    return tuple(
        torch.cat([each[n] if n < len(each) else torch.zeros_like(each[0]) for each in present])
        for n in range(max(map(len, present)))
    )
