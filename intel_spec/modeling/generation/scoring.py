"""Runs transformers' own chain of processors, where a call holds what a Request cannot."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
import transformers
from transformers import LogitsProcessorList

from intel_spec.decoding.generation import FinishReason
from intel_spec.decoding.runner import Floats
from intel_spec.errors import UsageError
from intel_spec.modeling.generation.settings import Settings

# The loop applies these itself, faster. They run only to report scores.
_FILTERS = "Temperature", "TopH", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta"
_BUILT_IN_FILTERS = (
    *filter(None, (getattr(transformers, f"{name}LogitsWarper", None) for name in _FILTERS)),
    transformers.LogitNormalization,
)


@dataclass(frozen=True)
class Callbacks:
    """The arguments of `generate` that are objects and not settings."""

    logits_processor: Sequence[Any] | None = None
    stopping_criteria: Sequence[Any] | None = None
    prefix_allowed_tokens_fn: Callable[[int, torch.Tensor], list[int]] | None = None
    negative_prompt_ids: torch.Tensor | None = None
    negative_prompt_attention_mask: torch.Tensor | None = None
    streamer: Any = None
    tokenizer: Any = None

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> "Callbacks":
        given = {each.name: keywords.pop(each.name, None) for each in fields(cls)}
        for name in "logits_processor", "stopping_criteria":
            each = given[name] or []
            if not (isinstance(each, list | tuple) and all(map(callable, each))):
                raise UsageError(f"{name} must be a list of callables. Wrap a single one in [].")
        return cls(**given)

    @property
    def see_the_batch(self) -> bool:
        """The caller's own code expects whole, padded batches."""
        return bool(
            self.logits_processor or self.stopping_criteria or self.prefix_allowed_tokens_fn
        )


def needs_transformers(settings: Settings, callbacks: Callbacks) -> bool:
    reports = settings["output_scores"] or settings["output_logits"]
    return bool(
        callbacks.see_the_batch
        or (reports and settings["return_dict_in_generate"])
        or settings["guidance_scale"] not in (None, 1)
        or settings["watermarking_config"]
    )


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """Its other threads would spin after each small job, on the cores that the next pass needs."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


class Scoring:
    """The processors and criteria of one row, or of a batch that moves in step."""

    def __init__(
        self, processors: list[Any], criteria: list[Any], settings: Settings, callbacks: Callbacks
    ) -> None:
        own = [*(callbacks.logits_processor or ()), *(callbacks.stopping_criteria or ())]
        cut = len(processors)
        while (
            cut
            and isinstance(processors[cut - 1], _BUILT_IN_FILTERS)
            and processors[cut - 1] not in own
        ):
            cut -= 1
        self._processors = list(map(_faster, processors[:cut]))
        self._filters = LogitsProcessorList(processors[cut:])
        of_the_loop = transformers.MaxLengthCriteria, transformers.EosTokenCriteria
        self.criteria = [c for c in criteria if c in own or not isinstance(c, of_the_loop)]
        reports = settings["return_dict_in_generate"]
        self.scores = list[torch.Tensor]() if reports and settings["output_scores"] else None
        self.logits = list[torch.Tensor]() if reports and settings["output_logits"] else None

    @property
    def reads_logits(self) -> bool:
        return bool(self._processors) or self.scores is not None or self.logits is not None

    @one_torch_thread()
    def process(self, ids: torch.Tensor, logits: Floats) -> Floats:
        scores = torch.tensor(logits)
        if self.logits is not None:
            self.logits.append(scores.clone())
        for processor in self._processors:  # their list would inspect each signature anew
            scores = processor(ids, scores)
        if self.scores is not None:
            self.scores.append(self._filters(ids, scores.clone()))
        return np.asarray(scores.float())

    def stops(self, ids: torch.Tensor) -> list[FinishReason | None]:
        reasons: list[FinishReason | None] = [None] * len(ids)
        limits = transformers.MaxTimeCriteria, transformers.MaxLengthCriteria
        for criterion in self.criteria:
            verdict = criterion(ids, None if self.scores is None else tuple(self.scores))
            for row in torch.as_tensor(verdict).expand(len(ids)).nonzero().flatten().tolist():
                if reasons[row] != "stop":
                    reasons[row] = "length" if isinstance(criterion, limits) else "stop"
        return reasons

    def process_row(self, tokens: Sequence[int], logits: Floats) -> Floats:
        return self.process(torch.tensor([tokens]), logits[None])[0, :]

    def stop_row(self, tokens: Sequence[int]) -> FinishReason | None:
        return self.stops(torch.tensor([tokens]))[0]


def _faster(processor: Any) -> Any:
    """These two search the whole vocabulary for each banned id, which can outlast a pass."""
    if type(processor) is transformers.SuppressTokensLogitsProcessor:
        banned, only_at = processor.suppress_tokens, None
    elif type(processor) is transformers.SuppressTokensAtBeginLogitsProcessor:
        banned, only_at = processor.begin_suppress_tokens, processor.begin_index
    else:
        return processor

    def suppress(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if only_at not in (None, input_ids.shape[1]):
            return scores
        known = banned[(banned >= 0) & (banned < scores.shape[1])]
        return scores.index_fill(1, known.long(), -torch.inf)

    return suppress
