from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from intel_spec.decoding.generation import Task
from intel_spec.decoding.lookahead import Constant, Heuristic, Situation
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.policy.cost_aware import CostAware
from intel_spec.decoding.policy.tree import Branching
from intel_spec.decoding.sampling import Filters, Noise
from intel_spec.decoding.verification import Greedy, Guess, SharedNoise
from intel_spec.errors import UsageError
from support.checks import assert_accepted_and_rejected
from support.toy import (
    VOCABULARY,
    ToyRunner,
    cheap_drafting,
    greedy_tokens,
    model_drafter,
    noisy_logits,
    run,
    scripted_drafter,
    toy_logits,
)

PROMPT = [1, 2, 3]
tokens = st.integers(0, VOCABULARY - 1)
policies = (
    st.builds(Constant, st.integers(1, 9), st.sampled_from([0, 0.4]))
    | st.builds(Heuristic, st.integers(1, 5))
    | st.builds(cheap_drafting, st.sampled_from([CostAware, Branching]))
    | st.builds(Constant, st.integers(1, 9), looks_up=st.just(True))
)
rules = st.just(Greedy()) | st.builds(
    SharedNoise,
    st.builds(Filters, st.floats(0.3, 2), st.integers(0, 5), st.floats(0.3, 1)),
    st.builds(Noise, st.integers(0, 99)),
)
requests = st.builds(
    Task,
    prompt=st.lists(tokens, min_size=1, max_size=9),
    max_new_tokens=st.integers(1, 30),
    eos_token_ids=st.frozensets(tokens, max_size=2),
    rule=rules,
    lookahead=policies,
    prediction=st.lists(tokens, max_size=20),
)


def noisy_drafter(**options):
    return model_drafter(ToyRunner(noisy_logits, **options))


slot_limits = st.none() | st.integers(1, 3)
drafters = st.builds(scripted_drafter, st.sets(st.integers(0, 40))) | st.builds(
    noisy_drafter, context=st.integers(1, 50), slots=slot_limits
)


targets = st.builds(
    ToyRunner,
    slots=slot_limits,
    trees=st.just(True),
    chunk=st.none() | st.integers(1, 9),
    forks=st.booleans(),
    cache_tokens=st.none() | st.integers(110, 250),
)


@given(st.lists(requests, min_size=1, max_size=4), drafters, targets)
def test_any_drafter_policy_stop_and_batch_gives_the_plain_tokens(batch, drafter, target):
    for generation in run(target, drafter, *batch):
        [plain] = run(ToyRunner(), None, replace(generation.task, lookahead=None))
        assert generation.tokens == plain.tokens
        assert generation.finish_reason == plain.finish_reason
        stats = generation.stats
        assert stats.new_tokens == len(plain.new_tokens)
        assert stats.new_tokens == stats.target_passes + stats.accepted_tokens
    assert not target.caches


@pytest.mark.parametrize("wrong", range(4, 16))
def test_a_wrong_guess_at_each_position(wrong):
    request = Task(PROMPT, 20, lookahead=Constant(20))
    [generation] = run(ToyRunner(), scripted_drafter({wrong}), request)
    assert generation.new_tokens == greedy_tokens(PROMPT, 20)
    assert generation.stats.target_passes == 3
    assert_accepted_and_rejected(generation.stats)


@pytest.mark.parametrize("limit", range(1, 13))
@pytest.mark.parametrize("eos", range(VOCABULARY))
def test_the_earlier_of_a_stop_and_the_limit_is_the_reason(limit, eos):
    expected = greedy_tokens(PROMPT, limit, {eos})
    request = Task(PROMPT, limit, frozenset({eos}), lookahead=Constant(5))
    [generation] = run(ToyRunner(), scripted_drafter(), request)
    assert generation.new_tokens == expected
    assert generation.finish_reason == ("stop" if expected[-1] == eos else "length")


def test_a_draft_that_always_proposes_the_end_does_not_end_the_text():
    eos = VOCABULARY - 1
    drafter = model_drafter(ToyRunner(lambda _: np.arange(VOCABULARY)))
    [generation] = run(ToyRunner(), drafter, Task([eos], 30, {eos}, lookahead=Constant(3)))
    assert generation.new_tokens == greedy_tokens([eos], 30, {eos})
    assert generation.stats.drafted_tokens > 0


def test_the_context_ends_the_text():
    request = Task(PROMPT, 100, lookahead=Constant(7))
    [generation] = run(ToyRunner(context=14), scripted_drafter(), request)
    assert generation.new_tokens == greedy_tokens(PROMPT, 11)
    assert generation.finish_reason == "length"


def test_a_processor_never_sees_a_rejected_token():
    seen = []

    def processor(tokens, logits):
        seen.append(list(tokens))
        return logits

    request = Task(PROMPT, 25, lookahead=Constant(4), processor=processor)
    [generation] = run(ToyRunner(), noisy_drafter(), request)
    assert seen == [generation.tokens[:end] for end in range(3, 28)]
    assert_accepted_and_rejected(generation.stats)


def test_a_failing_callback_ends_its_own_sequence_alone():
    loop = Loop(ToyRunner(), noisy_drafter())
    failing = loop.add(Task([1], 30, lookahead=Constant(3), stop=lambda text: 0 / (9 - len(text))))
    neighbour = loop.add(Task([2], 30, lookahead=Constant(3)))
    while loop.active:
        loop.step()
    assert (type(failing.error), failing.finish_reason) == (ZeroDivisionError, "error")
    assert neighbour.new_tokens == greedy_tokens([2], 30)


def test_a_long_prompt_is_read_in_chunks_while_others_go_on():
    loop = Loop(ToyRunner(chunk=20))
    early = loop.add(Task([1], 30))
    loop.step()
    late = loop.add(Task([2] * 100, 1))
    assert [list(loop.step()) for _ in range(5)] == [[early]] * 4 + [[early, late]]
    assert late.new_tokens == greedy_tokens([2] * 100, 1)


def test_sequences_join_and_leave_between_rounds():
    target, draft = ToyRunner(), ToyRunner(noisy_logits)
    loop = Loop(target, model_drafter(draft))
    first, leaver = (loop.add(Task([n], 30, lookahead=Constant(3))) for n in (1, 2))
    streamed = loop.step()[first] + loop.step()[first]
    loop.cancel(leaver)
    late = loop.add(Task([3], 9, lookahead=Constant(2)))
    while loop.active:
        streamed += loop.step().get(first, [])
    assert streamed == greedy_tokens([1], 30)
    assert late.new_tokens == greedy_tokens([3], 9)
    assert leaver.finish_reason == "cancelled"
    assert not target.caches
    assert not draft.caches


def test_the_draft_model_is_fed_each_committed_token_once():
    draft = ToyRunner()
    drafter = model_drafter(draft)
    [generation] = run(ToyRunner(), drafter, Task(PROMPT, 21, lookahead=Constant(4)))
    assert [token for feed in draft.feeds for token in feed.tokens] == generation.tokens[:-2]


@pytest.mark.parametrize("rule", [Greedy(), SharedNoise(Filters(), Noise(1))])
@pytest.mark.parametrize(("target_size", "draft_size"), [(11, 8), (8, 11)])
def test_a_padded_vocabulary_on_either_side(rule, target_size, draft_size):
    def runner(size):
        return ToyRunner(lambda prefix: toy_logits([len(prefix)])[:size], vocabulary=size)

    request = Task(PROMPT, 60, rule=rule)
    [plain] = run(runner(target_size), None, request)
    drafter = model_drafter(runner(draft_size), 8)
    [fast] = run(runner(target_size), drafter, replace(request, lookahead=Constant(4)))
    assert fast.tokens == plain.tokens
    assert fast.stats.accepted_tokens > 0


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "empty"), ([1] * 200, "at most 199"), ([1, 11], "id 11"), ([-1], "id -1")],
)
def test_a_bad_prompt_is_refused(prompt, message):
    target = ToyRunner()
    with pytest.raises(UsageError, match=message):
        Loop(target).add(Task(prompt, 5))
    assert not target.caches


def test_the_threshold_keeps_the_doubtful_guess_and_stops():
    policy = Constant(3, threshold=0.4)
    sure, doubtful = Guess(0, 0.4), Guess(0, 0.39)
    drafts = [], [sure, sure], [sure, doubtful], [sure] * 3
    sources = [policy.next_action(Situation(draft, 9, None, 1)) for draft in drafts]
    assert sources == ["model", "model", None, None]


def test_the_heuristic_adds_two_and_takes_one():
    policy, lengths = Heuristic(2), []
    for all_accepted in True, False, False, False, False, True:
        policy.observe([Guess(0, 1)] * policy.length, policy.length if all_accepted else 0)
        lengths.append(policy.length)
    assert lengths == [4, 3, 2, 1, 1, 3]
