"""The logits of given tokens, for perplexity and for loops that callers write themselves."""

from dataclasses import dataclass
from typing import Any

import torch

from intel_spec.decoding.loop import check_ids
from intel_spec.decoding.runner import Feed
from intel_spec.engines.loaded import LoadedModel
from intel_spec.errors import UsageError
from intel_spec.modeling.generation.inputs import Batch, as_id_matrix

IGNORED_LABEL = -100


@dataclass(frozen=True)
class TokenCache:
    """Stands in for `past_key_values`. The prefix cache finds the keys and values by the tokens."""

    ids: torch.Tensor
    mask: torch.Tensor

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.ids.shape[1])


def after_past(
    ids: torch.Tensor, attention_mask: Any, past: TokenCache | None
) -> tuple[torch.Tensor, Any]:
    """The whole text so far, and its mask."""
    if past is None:
        return ids, attention_mask
    if len(past.ids) != len(ids):
        raise UsageError("past_key_values is of another batch. Pass the last call's own.")
    if attention_mask is None:
        attention_mask = torch.cat([past.mask, torch.ones_like(ids, dtype=torch.bool)], dim=1)
    return torch.cat([past.ids, ids], dim=1), attention_mask


def pop_past(keywords: dict[str, Any]) -> TokenCache | None:
    """Newer releases of transformers call it `cache`."""
    named = [keywords.pop(name, None) for name in ("past_key_values", "cache")]
    given = [each for each in named if each is not None]
    if len(given) > 1:
        raise UsageError("cache is another name for past_key_values. Pass one of them.")
    if given and not isinstance(given[0], TokenCache):
        raise UsageError(
            "past_key_values of another engine cannot be used. Drop it and pass the whole text: "
            "what an earlier call has read is reused anyway."
        )
    return given[0] if given else None


def compute_logits(model: LoadedModel, batch: Batch, last: int) -> torch.Tensor:
    """[row, the `last` positions, vocabulary], with zeros where there is padding."""
    limits, prefixes = model.runner.limits, model.prefixes
    logits = torch.zeros(len(batch.ids), last, len(model.column_ids))
    for row, (tokens, scope) in enumerate(zip(batch.prompts(), batch.scopes, strict=True)):
        if not (places := batch.mask[row, -last:].nonzero().flatten().tolist()):
            continue
        if len(tokens) > limits.context:
            raise UsageError(
                f"The input has {len(tokens)} tokens, over the context of {limits.context}. "
                "Cut it into windows."
            )
        check_ids(tokens, limits)
        prefixes.require_room(len(tokens))
        lease = prefixes.acquire(tokens, scope, fresh=len(places))
        try:
            prefixes.make_room()
            feed = Feed(lease.slot, lease.cached, tokens[lease.cached :], len(places))
            [rows] = model.runner.forward([feed])
            lease.cached = len(tokens)
        finally:
            prefixes.give_back(lease)
            prefixes.end(scope)
        for index, place in enumerate(places):
            logits[row, place] = torch.tensor(rows.row(index))
    return logits


def cross_entropy(logits: torch.Tensor, labels: Any, shift: int) -> torch.Tensor:
    """With a `shift` of 1, each position predicts the label after it."""
    labels = as_id_matrix("labels", labels)
    if labels.shape != logits.shape[:2]:
        raise UsageError("labels and the inputs differ in shape. Give one label for each token.")
    rows = logits[:, : logits.shape[1] - shift].flatten(0, 1)
    return torch.nn.functional.cross_entropy(
        rows, labels[:, shift:].flatten(), ignore_index=IGNORED_LABEL
    )


def refuse_others(keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is not None and value is not False:
            raise UsageError(
                f"A forward call gives logits and a loss, and takes no {name}. Drop it."
            )
