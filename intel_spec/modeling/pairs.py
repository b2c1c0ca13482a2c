"""Which draft a call gets: the model's own, an assistant, or an early exit."""

import logging
import weakref
from collections.abc import Mapping
from typing import Any

from intel_spec.errors import UsageError
from intel_spec.modeling.assistants import pair_with
from intel_spec.modeling.generation.keywords import LOOKAHEAD_KEYWORDS
from intel_spec.modeling.loading import Prepared, Selection
from intel_spec.modeling.pair import Pair

logger = logging.getLogger(__name__)


class Pairs:
    """All share one loaded target. Each is made on first use, and keeps what it has learned."""

    def __init__(self, selection: Selection, prepared: Prepared) -> None:
        self.own = prepared.load()
        self._selection, self._prepared = selection, prepared
        self._assisted: weakref.WeakKeyDictionary[Any, Pair] = weakref.WeakKeyDictionary()
        self._exits: dict[int, Pair] = {}

    def pick(self, assistant: Any, tokenizers: tuple[Any, Any], exit_layers: int | None) -> Pair:
        if assistant is not None:
            if exit_layers:
                raise UsageError("assistant_early_exit needs no assistant_model. Drop one.")
            return self._with_assistant(assistant, tokenizers)
        if tokenizers[1] is not None:
            raise UsageError("assistant_tokenizer needs an assistant_model. Drop it.")
        return self._with_exit(exit_layers) if exit_layers else self.own

    def _with_assistant(self, assistant: Any, tokenizers: tuple[Any, Any]) -> Pair:
        if not hasattr(assistant, "save_pretrained"):
            raise UsageError(
                "assistant_model must be a loaded model. For a name, load with draft_model."
            )
        if assistant not in self._assisted:
            place = self._selection, self._prepared, self.own.target
            self._assisted[assistant] = pair_with(assistant, tokenizers, *place)
        return self._assisted[assistant]

    def _with_exit(self, layers: int) -> Pair:
        if layers not in self._exits:
            self._exits[layers] = Pair(self.own.target, self.own.target.early_exit(layers))
        return self._exits[layers]


def check_drafting(pair: Pair, keywords: Mapping[str, Any], has_prediction: bool) -> None:
    named = [name for name in LOOKAHEAD_KEYWORDS if keywords.get(name) is not None]
    fixed = [*named, *["prompt_lookup_num_tokens"] * bool(keywords.get("prompt_lookup_num_tokens"))]
    fixed += ["verification"] * (keywords.get("verification") == "rejection")
    if keywords.get("draft_tree") and fixed:
        raise UsageError(f"{fixed[0]} drafts chains. Drop it, or drop draft_tree.")
    if keywords.get("draft_tree") and not pair.target.runner.limits.trees:
        logger.warning("This runner has no tree masks, so it checks the best chain.")
    if not named or keywords.get("speculate") is False:
        return
    if not pair.experience.draft:
        raise UsageError(f"{named[0]} needs a draft. Load the model with a draft model.")
    if has_prediction or keywords.get("prompt_lookup_num_tokens"):
        other = "prediction" if has_prediction else "prompt_lookup_num_tokens"
        raise UsageError(f"{named[0]} drafts from the model alone. Drop it, or drop {other}.")
