"""Whatever is kept, and wherever, an answer is that of a model that has kept nothing."""

import functools
import itertools
import random

import pytest

from intel_spec import Session

pytestmark = pytest.mark.usefixtures("library")

FAMILIES = "llama", "qwen3_5_text", "lfm2", "gpt_oss", "gemma4_text"
END_OF_TURN = 2
ASKED = {"max_new_tokens": 8, "logprobs": 1}
CHOICES = {
    "keeping": [{"prefix_cache": False}, {}, {"prefix_dir_size": 1}, {"prefix_dir_size": 0.0003}],
    "batch": [{}, {"max_batch": 1}, {"max_batch": 2}],
    "size": [{}, {"cache_size": 0.002}],
    "format": [{}, {"cache_format": "int8"}],
}


def turn(seed, length):
    return [*random.Random(seed).choices(range(3, 250), k=length), END_OF_TURN]


def chat(*seeds):
    return [token for seed in (0, *seeds) for token in turn(seed, 20 + 23 * (seed % 4))]


def arithmetic(answer):
    return answer.token_ids, answer.logprobs


@pytest.fixture(scope="module")
def open_session(checkpoint, exported):
    def open_it(family, **options):
        pair = exported(checkpoint(family), draft_model=checkpoint(family, noise=0.08))
        return Session(pair, **options)

    return open_it


@pytest.fixture(scope="module")
def plain(open_session):
    session = functools.cache(open_session)

    @functools.cache
    def answer(family, prompt, cache_format=None):
        fresh = session(family, prefix_cache=False, cache_format=cache_format)
        return arithmetic(fresh.generate(prompt, speculate=False, **ASKED))

    return answer


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_slot_that_is_restored_from_disk_drops_the_snapshots_of_its_last_text(
    open_session, plain, tmp_path, family
):
    x, y = chat(3, 7, 2), chat(1, 5)
    with open_session(family, prefix_dir=tmp_path, max_batch=1) as session:
        for prompt in x, y, x, x[:100]:
            answer = session.generate(prompt, **ASKED)
            assert arithmetic(answer) == plain(family, tuple(prompt))
            session.models.pair().target.prefixes.archive.flush()
    assert answer.stats.cached_tokens >= len(chat())


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls_under_every_combination_of_cache_options(
    open_session, plain, tmp_path, family
):
    chance, totals = random.Random(family), {"cached": 0, "accepted": 0, "drafted": 0}
    whole = [chat(*seeds) for seeds in ((3, 7, 2), (3, 6), (1, 5), (1, 5, 4, 8))]
    prompts = [tuple(each[:end]) for each in whole for end in (60, 125, -9, None)]
    for number, parts in enumerate(itertools.product(*CHOICES.values())):
        options = {name: value for part in parts for name, value in part.items()}
        if "prefix_dir_size" in options:
            options["prefix_dir"] = tmp_path / str(number)
        with open_session(family, **options) as session:
            for _ in range(7):
                asked = chance.choices(prompts, k=chance.choice([1, 1, 2]))
                streams = [
                    session.stream(
                        each, use_cache=chance.random() < 0.9, num_assistant_tokens=3, **ASKED
                    )
                    for each in asked
                ]
                if chance.random() < 0.15:
                    next(streams[-1])
                    streams.pop().close()
                for prompt, stream in zip(asked, streams, strict=False):
                    answer = stream.complete()
                    due = plain(family, prompt, options.get("cache_format"))
                    assert arithmetic(answer) == due, options
                    for name in totals:
                        totals[name] += getattr(answer.stats, f"{name}_tokens")
                if archive := session.models.pair().target.prefixes.archive:
                    archive.flush()
    assert totals["cached"]
    assert 0 < totals["accepted"] < totals["drafted"]
