"""Our filters and penalties against those of transformers, on the same scores."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from intel_spec.decoding.sampling import Filters
from intel_spec.runtime.request.penalties import Penalties

SIZE = 300
WARPERS = {
    "top_h": ("TopHLogitsWarper", [0.2, 0.7]),
    "top_k": ("TopKLogitsWarper", [5, 150]),
    "top_p": ("TopPLogitsWarper", [0.5, 0.95]),
    "min_p": ("MinPLogitsWarper", [0.02, 0.4]),
    "typical_p": ("TypicalLogitsWarper", [0.3, 0.9]),
    "epsilon_cutoff": ("EpsilonLogitsWarper", [0.003, 0.9]),
    "eta_cutoff": ("EtaLogitsWarper", [0.002, 0.5]),
}


def scores_of(seed):
    return np.random.default_rng(seed).normal(0, 2, SIZE).astype(np.float32)


@given(
    st.integers(0, 999),
    st.fixed_dictionaries({}, optional={n: st.sampled_from(v) for n, (_, v) in WARPERS.items()}),
)
def test_any_combination_of_filters(seed, options):
    scores = torch.tensor(scores_of(seed))[None] / 0.8
    for name in filter(options.__contains__, WARPERS):
        scores = getattr(transformers, WARPERS[name][0])(options[name])(None, scores)
    actual = Filters(0.8, **options).apply(scores_of(seed)).probs_of(np.arange(SIZE))
    np.testing.assert_allclose(actual, scores.softmax(-1)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "processor"),
    [
        (
            {"sequence_bias": (biases := {(1,): 2.0, (2, 1): -1.0, (0, 1, 3): 4.0})},
            transformers.SequenceBiasLogitsProcessor(biases),
        ),
        (
            {"bad_words_ids": (words := [[9], [4], [1, 2], [0, 0, 3]])},
            transformers.NoBadWordsLogitsProcessor(words, 9),
        ),
        ({"no_repeat_ngram_size": 3}, transformers.NoRepeatNGramLogitsProcessor(3)),
        (
            {"encoder_no_repeat_ngram_size": 2},
            transformers.EncoderNoRepeatNGramLogitsProcessor(2, torch.tensor([[0, 1, 2, 1, 3]])),
        ),
        (
            {"exponential_decay_length_penalty": (2, 1.5)},
            transformers.ExponentialDecayLengthPenalty((2, 1.5), 9, 1),
        ),
    ],
)
@given(tokens=st.lists(st.integers(0, 3), min_size=1, max_size=12))
def test_penalties_that_look_at_several_tokens(options, processor, tokens):
    actual = Penalties(**options).processor(1, 99, [9], [0, 1, 2, 1, 3])(tokens, scores_of(0))
    expected = processor(torch.tensor([tokens]), torch.tensor(scores_of(0))[None])[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_openais_penalties_count_only_the_answer():
    penalties = Penalties(logit_bias={0: 5}, frequency_penalty=0.5, presence_penalty=2)
    scores = penalties.processor(2, 99, [], [])([0, 1, 1, 2, 2, 2], np.zeros(4, np.float32))
    assert scores.tolist() == [5, -2.5, -3.5, 0]
