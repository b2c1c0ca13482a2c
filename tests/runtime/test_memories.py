"""Models whose caches forget, through whole sessions: hybrids, and those with windows."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from intel_spec import IntelSpecError, Session
from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.conformance import logits_of
from intel_spec.engines.openvino.paged import graph
from intel_spec.kernels.arithmetic import PAGE_TOKENS
from support.checks import FINE, assert_accepted_and_rejected, open_runner

pytestmark = pytest.mark.usefixtures("library")

FORGETTING = "qwen3_5_text", "lfm2", "gpt_oss", "gemma4_text"
PROMPT, NEW = list(range(20, 60)), {"max_new_tokens": 60}


def turns(*texts):
    roles = "system", *("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def count_fed(runner, monkeypatch):
    fed, run = [], runner._run
    monkeypatch.setattr(runner, "_run", lambda ps: fed.extend(len(p.tokens) for p in ps) or run(ps))
    return fed


@pytest.fixture(scope="module")
def open_pair(checkpoint, exported):
    def open_session(family, **options):
        draft = checkpoint(family, noise=0.08)
        return Session(exported(checkpoint(family), draft_model=draft), **options)

    return open_session


@pytest.mark.parametrize("family", [*FORGETTING, "qwen3_5_moe_text", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize("sampling", [{}, {"seed": 1, "temperature": 1.0}])
def test_speculation_gives_the_plain_text_and_never_reads_a_token_again(
    open_pair, family, sampling, monkeypatch
):
    session = open_pair(family, prefix_cache=False)
    plain, pair = (
        session.generate(PROMPT, speculate=False, **NEW, **sampling),
        session.models.pair(),
    )
    fed, read = (
        count_fed(pair.target.runner, monkeypatch),
        count_fed(pair.draft.runner, monkeypatch),
    )
    chains = session.generate(PROMPT, num_assistant_tokens=4, **NEW, **sampling)
    assert_accepted_and_rejected(stats := chains.stats)
    assert sum(fed) == len(PROMPT) + stats.drafted_tokens + stats.target_passes - 1
    assert max(read[1:]) <= 2
    for options in {"draft_tree": True}, {"assistant_early_exit": 1, "num_assistant_tokens": 3}:
        assert session.generate(PROMPT, **options, **NEW, **sampling).token_ids == plain.token_ids
    assert chains.token_ids == plain.token_ids


@pytest.mark.parametrize("family", FORGETTING)
def test_a_later_turn_reads_only_itself_and_so_does_an_edited_one(open_pair, family, monkeypatch):
    session, history = open_pair(family), ["Be brief. " * 9, "First question. " * 6]
    fed = count_fed(session.models.pair().target.runner, monkeypatch)

    def tokens_read(*texts):
        fed.clear()
        answer = session.generate(turns(*texts), max_new_tokens=20, num_assistant_tokens=3)
        read = sum(fed) - answer.stats.drafted_tokens - answer.stats.target_passes + 1
        assert read == answer.stats.prompt_tokens - answer.stats.cached_tokens
        fresh = session.generate(turns(*texts), max_new_tokens=20, use_cache=False, speculate=False)
        assert answer.token_ids == fresh.token_ids
        return read

    def length(*texts):
        return len(session.requests.build(turns(*texts), {}).prompt)

    opening = len("\n.assistant\n")
    assert tokens_read(*history) == length(*history)
    longer = [*history, "An answer. " * 8, "Second question. " * 6]
    assert tokens_read(*longer) <= length(*longer) - length(*history) + opening
    edited = [*longer[:3], "Another one. " * 6]
    assert tokens_read(*edited) <= len("\n.user\n.") + len(edited[3]) + opening
    assert tokens_read(history[0], "Hi") <= len("\n.user\nHi.") + opening
    assert tokens_read(*longer) <= opening


@pytest.mark.parametrize("family", FORGETTING)
def test_a_long_message_is_read_again_from_near_its_change(checkpoint, exported, family):
    session = Session(exported(checkpoint(family, max_position_embeddings=4096)))
    new = {"max_new_tokens": 8}
    text = "".join(random.Random(0).choices("abcdefgh ", k=2060))
    session.generate(turns(text, "A question."), **new)
    for kept in 2050, 1500:
        changed = turns(text[:kept] + "Another end.", "A question.")
        answer = session.generate(changed, **new)
        assert answer.stats.cached_tokens >= kept - max(192, len(text) - kept)
        assert answer.token_ids == session.generate(changed, use_cache=False, **new).token_ids


@pytest.mark.parametrize("family", FORGETTING)
def test_raw_text_resumes_at_the_end_of_its_prompt_and_of_its_answer(open_pair, family):
    session, new = open_pair(family), {"max_new_tokens": 150}
    first, again = (session.generate(PROMPT, **new) for _ in range(2))
    assert (again.token_ids, again.stats.cached_tokens) == (first.token_ids, len(PROMPT) - 1)
    later = session.generate(longer := [*PROMPT, *first.token_ids, 7, 8], **NEW)
    assert later.stats.cached_tokens == len(longer) - 3
    assert later.token_ids == session.generate(longer, use_cache=False, **NEW).token_ids


@pytest.mark.parametrize("family", FORGETTING)
def test_callers_who_share_a_small_cache_get_their_own_answers_and_leave_nothing(open_pair, family):
    session = open_pair(family, cache_size=0.001)
    chats = [turns("Be brief. " * 5, f"Question {n}? " * n) for n in range(1, 7)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda chat: session.generate(chat, draft_tree=True, **NEW), chats))
    for chat, answer in zip(chats, answers, strict=True):
        assert (
            answer.token_ids
            == session.generate(chat, speculate=False, use_cache=False, **NEW).token_ids
        )
    (pair := session.models.pair()).forget_prefixes()
    for cache in pair.target.runner.cache, pair.draft.runner.cache:
        assert not cache.sequences
        assert not any(pool.pages.pages_in_use for pool in cache.pools)


@pytest.mark.parametrize("family", FORGETTING)
def test_any_order_of_feeds_trees_and_forks_equals_a_fresh_reading(checkpoint, exported, family):
    runner, choice = open_runner(exported(checkpoint(family))), random.Random(0)
    runner.remember_after({3})
    texts = {runner.open(): []}
    for _ in range(120):
        slot = choice.choice(list(texts))
        start = max(0, min(len(texts[slot]), 300) - choice.choice([0, 0, 1, 3, 40, 150]))
        if choice.random() < 0.2:
            slot, parent = runner.fork(slot, start), slot
            texts[slot] = texts[parent]
        tokens = choice.choices(range(3, 30), k=choice.choice([1, 2, 7, 7, 50, 200]))
        committed = choice.choice([None, start + 1, start + len(tokens)])
        parents, path = (
            ([-1, 0, 0, 2, 1, 3, 0], [0, 2, 3, 5])
            if len(tokens) == 7
            else (None, range(len(tokens)))
        )
        count = 7 if parents else 1
        [logits] = runner.forward([Feed(slot, start, tokens, count, parents, committed)])
        if parents:
            runner.keep_path(slot, start + 1, [start + node for node in path[1:]])
        texts[slot] = texts[slot][:start] + [tokens[node] for node in path]
        np.testing.assert_array_equal(
            logits.row(5 if parents else 0), logits_of(runner, texts[slot])[-1]
        )
    for slot in texts:
        runner.release(slot)
    assert not any(pool.pages.pages_in_use for pool in runner.cache.pools)


def test_an_interrupted_pass_leaves_no_wrong_state(checkpoint, exported, monkeypatch):
    runner = open_runner(exported(checkpoint("qwen3_5_text")))
    runner.forward([Feed(slot := runner.open(), 0, PROMPT[:30], 1, None, 30)])
    with monkeypatch.context() as patch:
        run = runner._program.run
        patch.setattr(runner._program, "run", lambda *given: run(*given) and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            runner.forward([Feed(slot, 30, [9] * 5, 1, None, 35)])
    [logits] = runner.forward([Feed(slot, 30, PROMPT[30:])])
    np.testing.assert_array_equal(logits.row(0), logits_of(runner, PROMPT)[-1])


def test_windows_hold_no_more_than_they_need_at_8000_tokens(checkpoint, exported):
    session = Session(exported(checkpoint("gpt_oss", sliding_window=128)))
    answer = session.generate(np.random.default_rng(0).integers(3, 259, 7900), max_new_tokens=100)
    full, windowed = (pool.pages for pool in session.models.pair().target.runner.cache.pools)
    assert full.pages_in_use * PAGE_TOKENS >= answer.stats.prompt_tokens + 99
    # It can go on from its end, the prompt's end and five places within. A pass writes 192 tokens.
    assert windowed.pages_in_use * PAGE_TOKENS <= 2 * (128 + PAGE_TOKENS) + 64 + 5 * 128
    assert windowed.capacity * PAGE_TOKENS <= 1.5 * (6 * 128 + 64 + 192 + 2 * PAGE_TOKENS)


def test_a_cache_that_cannot_hold_the_states_is_refused(checkpoint, exported):
    with pytest.raises(IntelSpecError, match="no room beside the model's states"):
        Session(exported(checkpoint("qwen3_5_text")), cache_size=0.0001)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_stock_kernels_speculate_on_a_hybrid_and_resume_at_a_turns_end(open_pair, family):
    session, exact = open_pair(family, kernels="stock"), open_pair(family, **FINE)
    fast = session.generate(PROMPT, num_assistant_tokens=4, **NEW)
    assert fast.token_ids == exact.generate(PROMPT, speculate=False, **NEW).token_ids
    assert_accepted_and_rejected(fast.stats)
    turn = [*PROMPT, 2]  # which is <|im_end|>
    session.generate([9, *turn, *range(40, 50)], max_new_tokens=4)
    edited = session.generate([9, *turn, *range(60, 70)], **NEW)
    assert edited.stats.cached_tokens == 1 + len(turn)
    assert edited.token_ids == exact.generate([9, *turn, *range(60, 70)], **NEW).token_ids
    with pytest.raises(IntelSpecError, match="Only the executor can leave a hybrid early"):
        session.generate(PROMPT, assistant_early_exit=1)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_hybrid_that_cannot_be_paged_decodes_plainly_and_says_why(
    open_pair, family, caplog, monkeypatch
):
    monkeypatch.setattr(graph, "paged_attention_transformation", lambda *_, **__: None)
    session = open_pair(family, kernels="stock")
    assert "decodes plainly" in session.engine.reason
    assert "decodes plainly" in caplog.text
    assert session.draft_engine is None
    first = session.generate(PROMPT, max_new_tokens=12)
    assert (
        first.token_ids == open_pair(family, **FINE).generate(PROMPT, max_new_tokens=12).token_ids
    )
    assert first.stats.drafted_tokens == 0
    assert (
        session.generate([*PROMPT, *first.token_ids], **NEW).stats.cached_tokens == len(PROMPT) + 11
    )
    with pytest.raises(IntelSpecError, match="num_assistant_tokens cannot apply on stock"):
        session.generate(PROMPT, num_assistant_tokens=3)
