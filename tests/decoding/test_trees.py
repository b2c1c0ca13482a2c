from dataclasses import replace

import numpy as np
import pytest

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.decoding.generation import Task
from intel_spec.decoding.lookahead import Situation
from intel_spec.decoding.policy.cost_aware import CostAware, Experience
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.policy.tree import Branching
from intel_spec.decoding.runner import HostLogits
from intel_spec.decoding.sampling import Filters, Noise
from intel_spec.decoding.verification import SharedNoise
from intel_spec.errors import UsageError
from intel_spec.runtime.request.speculation import Speculation
from support.checks import assert_accepted_and_rejected, left_padded, new_ids, pair_of
from support.toy import ToyRunner, greedy_tokens, model_drafter, noisy_logits, run

FLAT, STEEP = {1: 1, 8: 1.05, 24: 3}, {1: 1, 2: 1.3, 24: 16}


def decode(policy, check):
    target, experience = (
        ToyRunner(trees=True),
        Experience(CostCurve(check), CostCurve({1: 0.1, 24: 0.2})),
    )
    request = Task([1, 2, 3], 190, lookahead=policy(experience))
    [generation] = run(target, model_drafter(ToyRunner(noisy_logits)), request)
    assert generation.new_tokens == greedy_tokens([1, 2, 3], 190)
    return generation.stats, target.feeds[1:]


def test_where_width_is_cheap_a_tree_saves_passes_and_stays_within_it():
    (tree, feeds), (chain, _) = decode(Branching, FLAT), decode(CostAware, FLAT)
    assert chain.target_passes > 1.1 * tree.target_passes
    assert max(len(feed.tokens) for feed in feeds) <= 9
    assert_accepted_and_rejected(tree)


def test_where_width_is_dear_it_stays_a_chain():
    assert not any(feed.parents for feed in decode(Branching, STEEP)[1])


@pytest.fixture
def cheap_width(bundle, monkeypatch):
    def load(**options):
        model = SpeculativeModelForCausalLM.from_pretrained(bundle, **options)
        experience = Experience(CostCurve({1: 1, 48: 1.2}), CostCurve({1: 0.02, 24: 0.05}))
        runner, moves = pair_of(model).target.runner, []
        pair_of(model).experience, real = experience, runner.keep_path
        monkeypatch.setattr(runner, "keep_path", lambda *path: moves.append(path) or real(*path))
        return model, moves

    return load


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "seed": 1}, {"logits_processor": [lambda _, scores: scores.abs()]}],
)
def test_trees_give_the_plain_ids(library, cheap_width, options):
    model, moves = cheap_width()
    batch = left_padded([[n] * n for n in range(3, 15)]) | options | {"max_new_tokens": 60}
    output = model.generate(**batch, draft_tree=True, return_dict_in_generate=True)
    assert output.sequences.equal(model.generate(**batch, speculate=False))
    assert bool(moves) != ("logits_processor" in options)  # a steered row feeds its branch again
    assert_accepted_and_rejected(output.stats)


def test_a_runner_without_tree_masks_gets_a_chain(cheap_width, caplog):
    model, moves = cheap_width(kernels="stock")
    runner = pair_of(model).target.runner
    runner.limits = replace(runner.limits, trees=False)
    assert_accepted_and_rejected(new_ids(model, [5, 6], max_new_tokens=60, draft_tree=True)[1])
    assert (moves, "best chain" in caplog.text) == ([], True)
    with pytest.raises(UsageError, match="drafts chains"):
        new_ids(model, [5, 6], draft_tree=True, num_assistant_tokens=3)


def test_under_sampling_a_rival_is_rated_by_the_race_and_not_by_its_probability():
    rule, ids = SharedNoise(Filters(), Noise(3)), np.arange(1000)
    flat = HostLogits(np.zeros((1, 1000), np.float32))
    guess = rule.guess(flat, ids, 0, 5)
    chances = [each.confidence for each in rule.rivals(guess, flat, ids, 5, 3)]
    assert chances == sorted(chances, reverse=True)
    assert 20 * guess.confidence < chances[0] < sum(chances) < 1


@pytest.mark.parametrize(
    ("seconds", "asked", "policy"),
    [
        (0.04, None, Branching),
        (0.004, None, CostAware),
        (0.004, True, Branching),
        (0.04, False, CostAware),
    ],
)
def test_trees_are_the_default_where_a_pass_takes_long_enough(
    library, model, monkeypatch, seconds, asked, policy
):
    monkeypatch.setattr(pair_of(model), "experience", Experience(CostCurve({1: seconds}), None))
    assert type(Speculation(draft_tree=asked).lookahead(pair_of(model), False)) is policy


def test_a_full_batch_asks_for_no_rivals_until_it_has_emptied():
    policy = Branching(Experience(CostCurve(FLAT), None))
    for batch, rivals in (8, 0), (1, 3):
        policy.next_action(Situation([], 9, None, None, batch))
        assert policy.rivals == rivals
