"""Guesses from a grammar and from earlier answers."""

import pytest

from intel_spec import Session
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.drafting import lookup

SCHEMA = {
    "type": "object",
    "properties": {"quickly_jumping": {"type": "boolean"}, "over_a_wild_fox": {"type": "boolean"}},
    "required": ["quickly_jumping", "over_a_wild_fox"],
    "additionalProperties": False,
}


@pytest.fixture
def session(library, checkpoint, exported):
    """Its clock says that checking more tokens costs no more, as with a large model."""
    with Session(exported(checkpoint())) as opened:
        opened.models.pair().experience.check = CostCurve({1: 1.0, 4096: 1.0})
        yield opened


def origins(session, prompt, **options):
    deltas = list(stream := session.stream(prompt, max_new_tokens=60, **options))
    plain = options | {"speculate": False, "use_cache": False}
    assert stream.answer.token_ids == session.generate(prompt, max_new_tokens=60, **plain).token_ids
    return [delta.origin for delta in deltas]


def test_what_a_grammar_forces_is_guessed(session):
    assert origins(session, "a", json_schema=SCHEMA).count("grammar") > 35


def test_earlier_answers_are_guessed_from_only_where_prefixes_are_shared(session):
    assert "memory" not in origins(session, "Hello", use_cache=False) + origins(session, "Hello")
    assert origins(session, "Hello").count("memory") > 40
    assert "memory" not in origins(session, "Hello", use_cache=False)


def test_only_the_latest_answers_are_remembered(monkeypatch):
    monkeypatch.setattr(lookup, "_REMEMBERED_TOKENS", 10)
    answers = lookup.EarlierAnswers()
    for first in 0, 10, 20:
        answers.add(range(first, first + 10), 0)
    guesses = [answers.guess(range(first, first + 5), []) for first in (0, 10, 20)]
    assert [guess and guess.token for guess in guesses] == [None, 15, 25]
