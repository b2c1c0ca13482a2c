import pytest
from hypothesis import given
from hypothesis import strategies as st

from intel_spec.decoding.generation import Task
from intel_spec.decoding.lookahead import Constant
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.scopes import Scope
from support.toy import ToyRunner, greedy_tokens, model_drafter, noisy_logits, run

SYSTEM = [n % 7 for n in range(60)]


class Chat:
    def __init__(self, kept=1000, **limits):
        self.target, self.draft = ToyRunner(**limits), ToyRunner(noisy_logits, **limits)
        self.prefixes = PrefixCache(self.target, kept)
        self.drafter = model_drafter(self.draft, prefixes=PrefixCache(self.draft, kept))

    def ask(self, *prompts, scope=None):
        self.target.feeds, self.draft.feeds = [], []
        requests = [Task(each, 12, lookahead=Constant(3), scope=scope) for each in prompts]
        generations = run(self.target, self.drafter, *requests, prefixes=self.prefixes)
        for prompt, generation in zip(prompts, generations, strict=True):
            assert generation.new_tokens == greedy_tokens(prompt, 12)
        return generations


prompts = st.builds(
    lambda length, rest: SYSTEM[:length] + rest,
    st.sampled_from([0, 20, 60]),
    st.lists(st.integers(0, 1), min_size=1, max_size=3),
)


@given(
    st.lists(st.lists(prompts, min_size=1, max_size=3), max_size=5),
    st.builds(
        Chat,
        kept=st.sampled_from([1, 100, 1000]),
        slots=st.none() | st.integers(1, 3),
        forks=st.booleans(),
        chunk=st.none() | st.just(16),
        cache_tokens=st.none() | st.integers(160, 400),
    ),
)
def test_no_history_of_calls_changes_an_answer(calls, chat):
    for batch in calls:
        [first, *_] = chat.ask(*batch)
        chat.ask([*first.tokens, 3])


def test_the_second_turn_reads_only_its_new_tokens_in_both_models():
    chat = Chat()
    [first] = chat.ask(SYSTEM)
    [second] = chat.ask([*first.tokens, 1, 2])
    assert second.stats.cached_tokens == len(first.tokens) - 1
    assert chat.target.feeds[0].tokens == [first.tokens[-1], 1, 2]
    assert chat.draft.feeds[0].start >= len(first.tokens) - 5


def test_samples_of_one_prompt_read_it_once():
    chat = Chat(forks=True)
    assert [each.stats.cached_tokens for each in chat.ask(*[SYSTEM] * 3)] == [0, 59, 59]


def test_a_scope_shares_nothing_with_others_and_leaves_nothing():
    chat = Chat(forks=True)
    chat.ask(SYSTEM)
    held = len(chat.target.caches), len(chat.draft.caches)
    assert chat.ask(SYSTEM, scope=Scope())[0].stats.cached_tokens == 0
    assert (len(chat.target.caches), len(chat.draft.caches)) == held


def test_the_longest_unused_prefix_goes_first():
    chat, texts = Chat(kept=80, forks=True), [[n, *SYSTEM] for n in range(3)]
    for text in texts[0], texts[1], texts[0], texts[2]:
        chat.ask(text)
    assert [chat.prefixes.reusable(text, None) for text in texts] == [60, 0, 60]


def text_of(name, length):
    """Texts of different names have only their first two tokens in common."""
    return [0, 0, name % 7, name // 7 % 7, *(n % 5 for n in range(length))]


@pytest.mark.parametrize(
    "limits",
    [
        {"kept": 100, "forks": True},
        {"kept": 10_000, "forks": True},
        {"kept": 700, "forks": True, "cache_tokens": 800},
        {"kept": 10_000, "slots": 2},
    ],
)
def test_a_long_conversation_outlasts_its_side_requests(limits):
    chat, text = Chat(context=2000, **limits), text_of(48, 500)
    for _ in range(2):
        [turn] = chat.ask(text)
        for name in range(40):
            chat.ask(text_of(name, 10))
        text = [*turn.tokens, 1, 2]
        assert chat.prefixes.reusable(text, None) == len(turn.tokens) - 1


def test_a_long_conversation_that_has_ended_makes_way():
    chat, text = Chat(kept=100, forks=True, context=2000), text_of(48, 300)
    chat.ask(text)
    for name in range(40):
        chat.ask(text_of(name, 40))
    assert chat.prefixes.reusable(text, None) == 2


def test_shared_pages_count_once():
    chat, opening = Chat(kept=200, forks=True, context=2000), text_of(48, 500)
    answers = [chat.ask([*opening, name, name, 1])[0].tokens for name in range(5)]
    assert all(chat.prefixes.reusable([*each, 1], None) == len(each) - 1 for each in answers)
