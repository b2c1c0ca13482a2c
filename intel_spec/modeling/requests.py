"""From the settings of `generate` to requests for the loop."""

import torch

from intel_spec.decoding.generation import Task
from intel_spec.decoding.policy.cost_aware import CostAware
from intel_spec.decoding.policy.lookahead import MAX_DRAFT, Constant, Heuristic, Lookahead
from intel_spec.decoding.policy.tree import Branching
from intel_spec.decoding.sampling import Filters, Noise
from intel_spec.decoding.verification import Greedy, Rejection, Rule, SharedNoise
from intel_spec.errors import UsageError
from intel_spec.modeling.generation.keywords import LOOKAHEAD_KEYWORDS
from intel_spec.modeling.generation.settings import Settings, eos_ids, has_other_filters
from intel_spec.modeling.pair import Pair

# The defaults of transformers.
_DEFAULT_NEW_TOKENS = 20
_SCHEDULE_LENGTH = 5


def make_request(
    prompt: list[int], padded_length: int, settings: Settings, pair: Pair, sample: int
) -> Task:
    return Task(
        prompt,
        max_new_tokens=max_new_tokens(padded_length, settings),
        eos_token_ids=frozenset(eos_ids(settings)),
        rule=make_rule(settings, sample),
        lookahead=_lookahead(settings, pair) if settings["speculate"] is not False else None,
    )


def max_new_tokens(length: int, settings: Settings) -> int:
    if settings["max_new_tokens"] or not settings["max_length"]:
        return int(settings["max_new_tokens"] or _DEFAULT_NEW_TOKENS)
    if settings["max_length"] <= length:
        raise UsageError(
            f"max_length is {settings['max_length']}, and the prompt already has {length} tokens. "
            "Raise it, or set max_new_tokens."
        )
    return int(settings["max_length"] - length)


def make_rule(settings: Settings, sample: int = 0) -> Rule:
    if not settings["do_sample"]:
        return Greedy()
    seed = settings["seed"]
    if seed is None:  # from torch's generator, so that transformers.set_seed works
        seed = int(torch.randint(2**62, ()))
    top_p = 1.0 if settings["top_p"] is None else settings["top_p"]
    filters = Filters(settings["temperature"] or 1.0, settings["top_k"] or 0, top_p)
    rule = Rejection if settings["verification"] == "rejection" else SharedNoise
    return rule(filters, Noise(seed).at(sample), has_other_filters(settings))


def _lookahead(settings: Settings, pair: Pair) -> Lookahead:
    """Naming a length, a schedule or a threshold turns the automatic selection off."""
    if settings["prompt_lookup_num_tokens"]:
        return Constant(
            settings["prompt_lookup_num_tokens"], 0, True, settings["max_matching_ngram_size"]
        )
    length, schedule, threshold = named = [settings[name] for name in LOOKAHEAD_KEYWORDS]
    if named == [None] * 3 or not pair.draft:
        binds = settings["do_sample"] and settings["verification"] == "rejection"
        branches = settings["draft_tree"] and pair.target.runner.limits.trees and not binds
        return (Branching if branches else CostAware)(pair.experience)
    if length is None and schedule is None:
        return Constant(MAX_DRAFT, threshold)
    policy = Constant if schedule in (None, "constant") else Heuristic
    return policy(length or _SCHEDULE_LENGTH, threshold or 0.0)
