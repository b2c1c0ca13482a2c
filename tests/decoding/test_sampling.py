import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from intel_spec.decoding.generation import Task
from intel_spec.decoding.lookahead import Constant
from intel_spec.decoding.sampling import Filters, Noise
from intel_spec.decoding.stats import Stats
from intel_spec.decoding.verification import Rejection, SharedNoise
from intel_spec.errors import UsageError
from support.checks import assert_accepted_and_rejected
from support.toy import ToyRunner, cheap_drafting, model_drafter, run

SAMPLES, LENGTH = 2500, 4
# Logits of the next token, by the last token.
TARGET = np.log([[0.5, 0.3, 0.2], [0.25, 0.35, 0.4], [0.6, 0.15, 0.25]], dtype=np.float32)
DRAFT = np.log([[0.2, 0.7, 0.1], [0.1, 0.3, 0.6], [0.8, 0.15, 0.05]], dtype=np.float32)


class NoResidual(Rejection):
    """Wrong on purpose: after a rejection it draws from the target's whole distribution."""

    def decide(self, logits, row, position, guess):
        token = super().decide(logits, row, position, guess)
        if guess and token != guess.token:
            return self.filters.apply(logits.row(row)).draw(self.noise.at(9, position))
        return token


class Undrawn(Rejection):
    """Treats each guess as a lookup would make it: with no distribution behind it."""

    def guess(self, *arguments):
        return replace(super().guess(*arguments), draft_probs=None)


def reference_probs(logits, filters):
    scores = TemperatureLogitsWarper(filters.temperature)(None, torch.tensor(logits).double())
    if filters.top_k:
        scores = TopKLogitsWarper(filters.top_k)(None, scores)
    if filters.top_p < 1:
        scores = TopPLogitsWarper(filters.top_p)(None, scores)
    return scores.softmax(-1).numpy()


def p_value_of_joint(rule, filters, policy=lambda: Constant(2, 0.4)):
    """Over the three tokens that follow the first, which is never drafted."""
    drafter = model_drafter(ToyRunner(lambda prefix: DRAFT[prefix[-1]]), 3)
    requests = [
        Task(
            [0],
            LENGTH,
            rule=rule(filters, Noise(seed).at(0)),
            lookahead=policy(),
            prediction=[0, 1, 1],
        )
        for seed in range(SAMPLES)
    ]
    target = ToyRunner(lambda prefix: TARGET[prefix[-1]])
    generations = [run(target, drafter, request)[0] for request in requests]
    assert_accepted_and_rejected(Stats.of_batch([each.stats for each in generations]))

    probs, expected = reference_probs(TARGET, filters), Counter()
    for path in itertools.product(range(3), repeat=LENGTH):
        expected[path[1:]] += SAMPLES * np.prod(
            [probs[a, b] for a, b in itertools.pairwise((0, *path))]
        )
    counts, possible = Counter(tuple(each.new_tokens[1:]) for each in generations), +expected
    assert counts.keys() <= possible.keys()
    return chisquare([counts[path] for path in possible], list(possible.values())).pvalue


@pytest.mark.parametrize("rule", [SharedNoise, Rejection, Undrawn])
@pytest.mark.parametrize("filters", [Filters(), Filters(0.7, top_k=2), Filters(1.3, top_p=0.7)])
def test_samples_follow_the_targets_filtered_distribution(rule, filters):
    assert p_value_of_joint(rule, filters) > 0.001


@pytest.mark.parametrize("rule", [SharedNoise, Rejection])
def test_choosing_between_model_and_lookup_does_not_bias_samples(rule):
    assert p_value_of_joint(rule, Filters(), cheap_drafting) > 0.001


def test_the_chi_square_test_catches_a_wrong_rule():
    assert p_value_of_joint(NoResidual, Filters()) < 1e-9


@pytest.mark.parametrize("temperature", [0.05, 1.0, 3.0])
@pytest.mark.parametrize("top_k", [0, 1, 50, 9000])
@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.95, 1.0])
def test_filters_equal_those_of_transformers(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 3, 5000).astype(np.float32)
    logits[:100] = -np.inf
    filters = Filters(temperature, top_k, top_p)
    ours = filters.apply(logits).probs_of(np.arange(5000))
    np.testing.assert_allclose(ours, reference_probs(logits[None], filters)[0], atol=1e-9)


def test_a_tokens_noise_does_not_depend_on_which_tokens_are_in_play():
    noise = Noise(7).at(3)
    assert (
        noise.uniforms(np.arange(100))[[5, 70]].tolist()
        == noise.uniforms(np.array([5, 70])).tolist()
    )


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_scores_with_no_possible_token_are_an_error(value):
    with pytest.raises(UsageError, match="No token can be sampled"):
        Filters().apply(np.full(4, value, np.float32))
