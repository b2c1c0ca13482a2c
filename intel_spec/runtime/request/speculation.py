"""From the options of speculation to the policy that sizes each round."""

import logging

from intel_spec.decoding.lookahead import MAX_DRAFT, Constant, Heuristic, Lookahead
from intel_spec.decoding.policy.cost_aware import CostAware
from intel_spec.decoding.policy.tree import Branching
from intel_spec.errors import UsageError
from intel_spec.options import Keywords
from intel_spec.runtime.opening.pair import Pair
from intel_spec.runtime.request.options import SpeculationOptions

logger = logging.getLogger(__name__)

# Naming any of these turns the automatic choice off.
FIXED_LOOKAHEAD = (
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
)
_SCHEDULE_LENGTH = 5  # as in transformers
_TREES_FROM_SECONDS = 0.015  # for a pass. Choosing a tree takes about a millisecond


class Speculation(SpeculationOptions):
    """A request's way to guess tokens."""

    def lookahead(self, pair: Pair, binds_guesses: bool) -> Lookahead | None:
        if not (self.speculate and pair.limits.rolls_back):
            return None
        looks_up = pair.limits.writes == "tokens"
        if not (looks_up or pair.draft):
            return None
        if self.prompt_lookup_num_tokens and looks_up:
            return Constant(self.prompt_lookup_num_tokens, 0, True, self.max_matching_ngram_size)
        length, schedule, threshold = named = [getattr(self, name) for name in FIXED_LOOKAHEAD]
        if named == [None] * 3 or not pair.draft:
            pays = pair.experience.check(1) >= _TREES_FROM_SECONDS
            wanted = pays if self.draft_tree is None else self.draft_tree
            if wanted and pair.limits.trees and not binds_guesses:
                return Branching(pair.experience, is_tight=bool(pair.limits.widths))
            return CostAware(pair.experience, looks_up)
        if length is None and schedule is None:
            return Constant(MAX_DRAFT, threshold)
        policy = Constant if schedule in (None, "constant") else Heuristic
        return policy(length or _SCHEDULE_LENGTH, threshold or 0.0)


def check_drafting(pair: Pair, given: Keywords) -> None:
    """Refuses what the caller has asked for and cannot have. A checkpoint's defaults may yield."""
    named = [name for name in FIXED_LOOKAHEAD if given.get(name) is not None]
    lookups = [n for n in ("prediction", "prompt_lookup_num_tokens") if given.get(n) is not None]
    chains = [*named, *(name for name in lookups if name != "prediction")]
    if given.get("verification") == "rejection":
        chains.append("verification")
    asked = [*named, *lookups, *(n for n in ("draft_tree", "assistant_early_exit") if given.get(n))]
    if asked and not pair.limits.rolls_back and given.get("speculate") is not False:
        raise UsageError(f"{asked[0]} cannot apply on {pair.target.engine}. Drop it.")
    if given.get("draft_tree") and chains:
        raise UsageError(f"{chains[0]} drafts chains. Drop it, or drop draft_tree.")
    if given.get("draft_tree") and not pair.limits.trees:
        logger.warning("This runner has no tree masks, so it checks the best chain.")
    if not named or given.get("speculate") is False:
        return
    if not pair.draft:
        raise UsageError(f"{named[0]} needs a draft. Load the model with a draft model.")
    if lookups:
        raise UsageError(f"{named[0]} drafts from the model alone. Drop it, or drop {lookups[0]}.")
