import copy

from intel_spec.decoding.generation import Task
from intel_spec.decoding.policy.cost_aware import CostAware
from intel_spec.decoding.policy.tree import Branching
from intel_spec.decoding.scopes import Scope
from intel_spec.drafting import successors
from intel_spec.drafting.combined import CombinedDrafter
from intel_spec.drafting.hints import SharedLookups
from intel_spec.drafting.successors import Successors
from support.checks import assert_accepted_and_rejected
from support.toy import ToyRunner, cheap_drafting, run, toy_logits

SIZE = 200


def mostly_by_the_last_token(prefix):
    return toy_logits(prefix[-1:], SIZE) + 0.2 * toy_logits(prefix, SIZE, salt=1)


def answer(table, policy=Branching, scope=None):
    target = ToyRunner(mostly_by_the_last_token, vocabulary=SIZE, trees=True)
    task = Task([1, 2, 3], 30, lookahead=policy and cheap_drafting(policy), scope=scope)
    return run(target, CombinedDrafter(None, table), task)[0]


def test_what_one_answer_teaches_saves_passes_in_the_next():
    table = SharedLookups()
    table.tables_for(None).answers = None  # or lookups would find the first answer whole
    plain, chain = answer(table, None), answer(table, CostAware)
    first, second = answer(table), answer(table)
    assert plain.new_tokens == first.new_tokens == second.new_tokens
    assert second.stats.target_passes < 0.6 * min(
        first.stats.target_passes, chain.stats.target_passes
    )
    assert "successor" in second.origins
    assert_accepted_and_rejected(second.stats)


def test_a_private_sequence_neither_teaches_nor_learns():
    table, cold = SharedLookups(), answer(SharedLookups()).stats.target_passes
    answer(table, scope=Scope())
    assert answer(table).stats.target_passes == cold
    assert answer(table, scope=Scope()).stats.target_passes == cold


def test_every_owner_starts_from_the_habits_and_none_changes_them():
    habits = {n: (4.0, {int(toy_logits([n], SIZE).argmax()): 3.0}) for n in range(SIZE)}
    before, table = copy.deepcopy(habits), SharedLookups(habits)
    cold, stranger, owner = answer(SharedLookups()), answer(table, scope=Scope()), answer(table)
    assert cold.new_tokens == stranger.new_tokens == owner.new_tokens
    assert (
        stranger.stats.target_passes == owner.stats.target_passes < 0.6 * cold.stats.target_passes
    )
    assert_accepted_and_rejected(stranger.stats)
    assert habits == before


def test_a_pair_of_tokens_outweighs_the_last_alone():
    table = Successors()
    table.learn((1, 5), [(7, 0.9)])
    table.learn((2, 5), [(8, 0.9)])
    assert [table.after((before, 5))[0][0] for before in (1, 2, 3)] == [7, 8, 8]
    assert table.after((5, 6)) == []
    assert sum(chance for _, chance in table.after((1, 5))) < 0.9


def test_the_table_forgets_its_oldest_contexts(monkeypatch):
    monkeypatch.setattr(successors, "_MOST_CONTEXTS", 10)
    table = Successors()
    for token in range(50):
        table.learn((0, token), [(token + 1, 1.0)])
    assert [token for token in range(50) if table.after((0, token))] == [45, 46, 47, 48, 49]
