"""`warmup` learns the habits of a model that has no draft, and later sessions guess from them."""

import pytest

from intel_spec import Session
from intel_spec.environment import cache_root
from support.checks import assert_accepted_and_rejected

pytestmark = pytest.mark.usefixtures("library")

PROMPT = list(range(40, 60))


@pytest.fixture
def model(checkpoint, exported, request):
    """Its layers add so little that a token nearly settles the next."""
    folder = exported(checkpoint("granite", residual_multiplier=0.01, tie_word_embeddings=False))
    request.getfixturevalue("empty_cache")
    return folder


def answer(model):
    return Session(model).generate(PROMPT, max_new_tokens=60, do_sample=False, draft_tree=True)


def test_habits_save_passes_and_change_no_token(cli, model, monkeypatch):
    monkeypatch.setattr("intel_spec.decoding.policy.costs.CostCurve.__call__", lambda *_: 0.1)
    cold = answer(model)
    assert "habits are kept" in cli("warmup", model)[1]
    warm = answer(model)
    assert warm.token_ids == cold.token_ids
    assert warm.stats.target_passes < cold.stats.target_passes
    assert_accepted_and_rejected(warm.stats)
    assert "habits are kept" not in cli("warmup", model)[1]
    assert "habits of models" in cli("cache")[1]


def test_a_model_with_a_draft_learns_none(cli, bundle):
    assert "habits are kept" not in cli("warmup", bundle)[1]


def test_a_damaged_file_costs_a_warning_and_is_made_again(cli, model, caplog):
    cli("warmup", model)
    [file] = (cache_root() / "habits").iterdir()
    for text in (
        "[[5, 1",
        "7",
        "[[5, 1, [[99999999, 0.5]]]]",
        "[[5, 1, [[6, NaN]]]]",
        '[[5, "", []]]',
    ):
        file.write_text(text)
        caplog.clear()
        assert answer(model).token_ids
        assert "is damaged" in caplog.text
    assert "habits are kept" in cli("warmup", model)[1]
