"""The draft model checks what lookups expect, in the step that it takes anyway."""

import numpy as np
import pytest

from intel_spec.decoding.drafter import DraftRequest
from intel_spec.decoding.generation import Task
from intel_spec.decoding.policy.cost_aware import CostAware, Experience
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.verification import Greedy, Guess
from intel_spec.drafting.model import ModelGuesser
from support.checks import assert_accepted_and_rejected
from support.toy import (
    VOCABULARY,
    ToyRunner,
    cheap_drafting,
    greedy_tokens,
    model_drafter,
    noisy_logits,
    run,
)

PROMPT = [1, 2, 3]
DUE = greedy_tokens(PROMPT, 6)


@pytest.mark.parametrize(
    ("right", "context", "count"), [(0, 200, 1), (2, 200, 3), (4, 200, 5), (4, 4, 2)]
)
def test_each_foreseen_token_that_it_confirms_gives_another_guess(right, context, count):
    runner = ToyRunner(context=context)
    guesser = ModelGuesser(runner, np.arange(VOCABULARY))
    foreseen = [(token + (n >= right)) % VOCABULARY for n, token in enumerate(DUE[:4])]
    request = DraftRequest(0, PROMPT, 9, Greedy(), cheap_drafting(), foreseen=foreseen)
    [guesses] = guesser.guess([(request, [])])
    assert ([guess.token for guess in guesses], len(runner.feeds)) == (DUE[:count], 1)
    if context > len(PROMPT) + count:
        assert guesser.guess([(request, guesses)])[0][0].token == DUE[count]


@pytest.mark.parametrize(("step", "foreseen"), [({1: 0.1, 24: 0.1}, 5), ({1: 0.1, 24: 2.4}, 0)])
def test_it_reads_ahead_only_where_more_tokens_are_cheap(step, foreseen):
    policy = CostAware(Experience(CostCurve({1: 1}), CostCurve(step)))
    assert policy.foresee([], 6, lambda _: Guess(7, 0.8, origin="lookup")) == [7] * foreseen


def test_the_text_is_that_of_plain_decoding():
    draft, task = ToyRunner(noisy_logits), Task(PROMPT, 150, lookahead=cheap_drafting())
    [generation] = run(ToyRunner(), model_drafter(draft), task)
    assert generation.new_tokens == greedy_tokens(PROMPT, 150)
    assert any(feed.num_logits > 1 for feed in draft.feeds)
    assert_accepted_and_rejected(generation.stats)
