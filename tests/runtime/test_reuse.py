"""One model over many calls: prefixes, memory bounds and cancellations."""

import contextlib
import gc
import itertools
import random
import sys

import psutil
import pytest

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.errors import UsageError
from support.checks import assert_holds_only_kept_prefixes, left_padded, new_ids, pair_of

load = SpeculativeModelForCausalLM.from_pretrained
SYSTEM = list(range(3, 153))
FOUR = {"num_assistant_tokens": 4}


class HangUp:
    def __init__(self, after):
        self._left = after

    def put(self, _):
        self._left -= 1
        if self._left < 0:
            raise ConnectionError

    def end(self):
        pass


def test_each_turn_equals_a_fresh_model_and_reads_only_what_is_new(library, bundle):
    model, fresh = load(bundle), load(bundle, prefix_cache=False)

    def cached(prompt):
        (ids, stats), (due, cold) = (new_ids(each, prompt, **FOUR) for each in (model, fresh))
        assert (ids, stats.accepted_tokens, cold.cached_tokens) == (due, cold.accepted_tokens, 0)
        return stats.cached_tokens

    assert cached(SYSTEM) == 0
    second = SYSTEM + new_ids(fresh, SYSTEM)[0] + [7, 8, 9]
    assert cached(second) == len(second) - 4
    assert cached([*second[:-2], 5, 5]) == len(second) - 2
    assert cached([200, 201]) == 0
    with pytest.raises(ConnectionError):
        model.generate([[*second, 1]], streamer=HangUp(6), **FOUR)
    assert cached(SYSTEM) == len(SYSTEM) - 1
    assert new_ids(model, SYSTEM, use_cache=False)[1].cached_tokens == 0
    assert pair_of(fresh).target.runner.pages.pages_in_use == 0


@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_pass_that_is_interrupted_leaves_no_false_prefix(library, bundle, monkeypatch, role):
    model = load(bundle)
    due, stats = new_ids(model, SYSTEM, use_cache=False, **FOUR)
    runner, calls = getattr(pair_of(model), role).runner, itertools.count()
    real = runner._run
    monkeypatch.setattr(runner, "_run", lambda p: real(p) if next(calls) % 999 else sys.exit())
    with pytest.raises(SystemExit):
        new_ids(model, SYSTEM, **FOUR)
    again, later = new_ids(model, SYSTEM, **FOUR)
    assert (again, later.accepted_tokens) == (due, stats.accepted_tokens)


def test_cache_size_bounds_both_caches_and_rows_wait_their_turn(library, bundle, model):
    small = load(bundle, cache_size=0.0005)
    batch = left_padded([[n, *SYSTEM] for n in range(5)]) | FOUR | {"max_new_tokens": 60}
    assert small.generate(**batch).equal(model.generate(**batch))
    runners = pair_of(small).target.runner, pair_of(small).draft.runner
    arrays = [array for each in runners for array in each.cache.pools[0]._arrays()]
    assert 0 < sum(array.nbytes for array in arrays) <= 500_000
    with pytest.raises(UsageError, match="raise cache_size"):
        small.generate([SYSTEM * 3])


def test_memory_stays_flat_over_1000_mixed_calls_with_cancellations(bundle):
    model, chance = load(bundle), random.Random(0)
    kinds = [
        dict,
        lambda: {"streamer": HangUp(chance.randrange(4))},
        lambda: {"do_sample": True, "num_return_sequences": 2},
        lambda: {"logits_processor": [lambda ids, scores: HangUp(0).put(ids)]},
        lambda: {"use_cache": False, "output_scores": True, "return_dict_in_generate": True},
        lambda: {"num_beams": 2},
    ]

    def after(calls):
        for _ in range(calls):
            prompt = SYSTEM[: chance.randrange(40)] + chance.choices(range(259), k=3)
            with contextlib.suppress(ConnectionError):
                model.generate([prompt], max_new_tokens=4, **FOUR, **chance.choice(kinds)())
        gc.collect()
        return psutil.Process().memory_info().rss, len(gc.get_objects())

    (memory, objects), (later_memory, later_objects) = after(200), after(800)
    assert later_memory - memory < 8e6
    assert later_objects - objects < 200
    assert_holds_only_kept_prefixes(model)
