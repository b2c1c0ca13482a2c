"""What `generate` returns and streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils import ModelOutput

from intel_spec.decoding.generation import Generation
from intel_spec.decoding.stats import Stats
from intel_spec.modeling.generation.scoring import Scoring


@dataclass
class SpeculativeOutput(ModelOutput):  # type: ignore[misc]
    """This is what `generate` returns under `return_dict_in_generate=True`."""

    sequences: torch.Tensor
    stats: Stats | None = None
    finish_reasons: list[str] | None = None  # for each row, "stop" or "length"
    scores: tuple[torch.Tensor, ...] | None = None
    logits: tuple[torch.Tensor, ...] | None = None
    sequences_scores: torch.Tensor | None = None
    beam_indices: torch.Tensor | None = None
    past_key_values: None = None  # prefixes are reused without it
    cache: None = None  # its name in newer releases of transformers


class Columns:
    """This holds the rows' tokens, and streams them a position at a time. Ended rows are padded."""

    def __init__(self, ids: torch.Tensor, pad: int, streamer: Any) -> None:
        self._parts, self._added, self._pad, self._streamer = [ids], 0, pad, streamer
        if streamer:
            streamer.put(ids)

    @property
    def ids(self) -> torch.Tensor:
        """Joined only on demand, since a large copy wakes torch's threads beside the passes."""
        self._parts = [torch.cat(self._parts, dim=1)]
        return self._parts[0]

    def add(self, tokens: Sequence[int | None]) -> None:
        """None stands for a row that has ended."""
        column = torch.tensor([self._pad if token is None else token for token in tokens])
        self._parts.append(column[:, None])
        self._added += 1
        if self._streamer:
            self._streamer.put(column)

    def catch_up(self, rows: Sequence[Generation]) -> None:
        """Adds the positions that every running row has reached."""
        running = [each.stats.new_tokens for each in rows if not each.finish_reason]
        ready = min(running or [max(each.stats.new_tokens for each in rows)])
        for index in range(self._added, ready):
            self.add([_new_token(each, index) for each in rows])


def _new_token(row: Generation, index: int) -> int | None:
    return row.tokens[row.stats.prompt_tokens + index] if index < row.stats.new_tokens else None


def output_of(
    ids: torch.Tensor, rows: Sequence[Generation], scorings: Sequence[Scoring]
) -> SpeculativeOutput:
    for each in rows:
        each.warn_if_cut()
    return SpeculativeOutput(
        ids,
        Stats.of_batch([each.stats for each in rows]),
        [str(each.finish_reason) for each in rows],
        join_rows([each.scores for each in scorings]),
        join_rows([each.logits for each in scorings]),
    )


def search_stats(prompt_tokens: int, new_tokens: int, rows: int, times: Sequence[float]) -> Stats:
    """A search has no guesses. `times` are those of its start and of the end of each step."""
    stats = Stats(prompt_tokens, new_tokens, new_tokens, decoded_tokens=new_tokens - rows)
    stats.first_token_seconds, stats.decode_seconds = times[1] - times[0], times[-1] - times[1]
    return stats


def join_rows(groups: Sequence[list[torch.Tensor] | None]) -> tuple[torch.Tensor, ...] | None:
    """One [row, vocabulary] for each position. Past its end, a row holds zeros."""
    present = [group for group in groups if group]
    if not present:
        return None
    return tuple(
        torch.cat([each[n] if n < len(each) else torch.zeros_like(each[0]) for each in present])
        for n in range(max(map(len, present)))
    )
