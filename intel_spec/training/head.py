"""Chooses the tokens that a trimmed head keeps."""

from collections.abc import Collection, Sequence

import numpy as np

from intel_spec.training.samples import Sample

# The prior weighs as much as this many tokens of text, times the logarithm of the vocabulary.
_PRIOR_TOKENS = 500
_PRIOR_OFFSET = 100


def likeliest_tokens(
    samples: Sequence[Sample], count: int, vocabulary: int, always: Collection[int]
) -> list[int]:
    """By the target's probabilities on its own text, and by id where that text is silent.

    Tokenizers number their tokens roughly by frequency, so Zipf's law makes a fair prior.
    """
    scores = _PRIOR_TOKENS / (np.arange(vocabulary) + _PRIOR_OFFSET)
    for sample in samples:
        known = sample.top_ids < vocabulary
        np.add.at(scores, sample.top_ids[known], sample.top_probs[known])
    scores[[token for token in always if token < vocabulary]] = np.inf
    return sorted(np.argsort(-scores, kind="stable")[:count].tolist())
