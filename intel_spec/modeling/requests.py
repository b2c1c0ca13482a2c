"""From the inputs and settings of `generate` to requests for the loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import (
    LogitsProcessorList,
    MinNewTokensLengthLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
)

from intel_spec.decoding.cost_aware import CostAware, Experience
from intel_spec.decoding.generation import Processor, Request
from intel_spec.decoding.lookahead import MAX_DRAFT, Constant, Heuristic, Lookahead
from intel_spec.decoding.runner import Floats
from intel_spec.decoding.sampling import Filters, Noise
from intel_spec.decoding.verification import Greedy, Rejection, Rule, SharedNoise
from intel_spec.errors import UsageError
from intel_spec.modeling.settings import LOOKAHEAD_KEYWORDS, Settings

# The defaults of transformers.
_DEFAULT_NEW_TOKENS = 20
_SCHEDULE_LENGTH = 5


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


def as_token_list(name: str, value: Any, vocabulary: int) -> list[int]:
    """One sequence of ids, with or without a batch axis."""
    tokens = value.tolist() if hasattr(value, "tolist") else [] if value is None else value
    if isinstance(tokens, list | tuple) and len(tokens) == 1 and isinstance(tokens[0], list):
        tokens = tokens[0]
    if not isinstance(tokens, list | tuple) or not all(
        type(token) is int and 0 <= token < vocabulary for token in tokens
    ):
        raise UsageError(f"{name} must be text, or one sequence of token ids below {vocabulary}.")
    return list(tokens)


def unpad(input_ids: torch.Tensor, attention_mask: Any) -> list[list[int]]:
    if attention_mask is None:
        return list(input_ids.tolist())
    mask = as_id_matrix("attention_mask", attention_mask).bool()
    if mask.shape != input_ids.shape:
        raise UsageError("attention_mask and input_ids differ in shape. Pass the tokenizer's pair.")
    return [row[kept].tolist() for row, kept in zip(input_ids, mask, strict=True)]


def eos_ids(settings: Settings) -> list[int]:
    value = settings["eos_token_id"]
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def make_request(
    prompt: list[int],
    padded_length: int,
    settings: Settings,
    experience: Experience,
    prediction: Sequence[int],
) -> Request:
    return Request(
        prompt,
        max_new_tokens=_max_new_tokens(padded_length, settings),
        eos_token_ids=frozenset(eos_ids(settings)),
        rule=make_rule(settings),
        lookahead=_lookahead(settings, experience) if settings["speculate"] is not False else None,
        processor=_processor(len(prompt), settings),
        prediction=prediction,
    )


def _max_new_tokens(length: int, settings: Settings) -> int:
    if settings["max_new_tokens"] or not settings["max_length"]:
        return int(settings["max_new_tokens"] or _DEFAULT_NEW_TOKENS)
    if settings["max_length"] <= length:
        raise UsageError(
            f"max_length is {settings['max_length']}, and the prompt already has {length} tokens. "
            "Raise it, or set max_new_tokens."
        )
    return int(settings["max_length"] - length)


def make_rule(settings: Settings) -> Rule:
    if not settings["do_sample"] or settings["temperature"] == 0:
        return Greedy()
    seed = settings["seed"]
    if seed is None:  # from torch's generator, so that transformers.set_seed works
        seed = int(torch.randint(2**62, ()))
    top_p = 1.0 if settings["top_p"] is None else settings["top_p"]
    filters = Filters(settings["temperature"] or 1.0, settings["top_k"] or 0, top_p)
    rule = Rejection if settings["verification"] == "rejection" else SharedNoise
    return rule(filters, Noise(seed).at(0))


def _lookahead(settings: Settings, experience: Experience) -> Lookahead:
    """Naming a length, a schedule or a threshold turns the automatic choice off."""
    if settings["prompt_lookup_num_tokens"]:
        return Constant(settings["prompt_lookup_num_tokens"], looks_up=True)
    length, schedule, threshold = named = [settings[name] for name in LOOKAHEAD_KEYWORDS]
    if named == [None] * 3 or not experience.draft:
        return CostAware(experience)
    if length is None and schedule is None:
        return Constant(MAX_DRAFT, threshold)
    policy = Constant if schedule in (None, "constant") else Heuristic
    return policy(length or _SCHEDULE_LENGTH, threshold or 0.0)


def _processor(prompt_length: int, settings: Settings) -> Processor | None:
    processors = LogitsProcessorList()
    if settings["repetition_penalty"] not in (None, 1):
        processors.append(RepetitionPenaltyLogitsProcessor(float(settings["repetition_penalty"])))
    if settings["no_repeat_ngram_size"]:
        processors.append(NoRepeatNGramLogitsProcessor(settings["no_repeat_ngram_size"]))
    if settings["min_new_tokens"] and (eos := eos_ids(settings)):
        processors.append(
            MinNewTokensLengthLogitsProcessor(prompt_length, settings["min_new_tokens"], eos)
        )

    def process(tokens: Sequence[int], logits: Floats) -> Floats:
        scores = processors(torch.tensor([tokens]), torch.from_numpy(logits[None].copy()))
        return np.asarray(scores[0], np.float32)

    return process if processors else None
