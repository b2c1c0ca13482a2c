"""What is particular to the paged runner. test_runners.py has what all runners share."""

import numpy as np
import openvino as ov
import pytest

from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.conformance import feed, logits_of
from intel_spec.engines.base.paged.runner import split_into_passes
from support.checks import FINE, mean_kl, open_runner
from support.gpu import Plugin

TOKENS = np.random.default_rng(0).integers(3, 259, 420).tolist()


def test_the_cache_grows_on_demand_and_its_pages_are_reused(bundle):
    runner = open_runner(bundle)
    assert runner.pages.capacity == 0
    logits_of(runner, TOKENS, step=20)
    capacity = runner.pages.capacity
    assert 420 <= 32 * capacity < 2 * 420
    logits_of(runner, TOKENS)
    assert (runner.pages.capacity, runner.pages.pages_in_use) == (capacity, 0)


def test_only_the_rows_asked_for_get_logits(bundle):
    runner = open_runner(bundle, kernels="stock")
    [logits] = runner.forward([Feed(runner.open(), 0, TOKENS, num_logits=2)])
    assert len(logits.values) == runner._request.get_output_tensor().shape[0] == 2


def test_passes_are_bounded_and_share_out_the_logits():
    feeds = [Feed(0, 10, [1, 2, 3, 4, 5], num_logits=2), Feed(1, 0, [6, 7, 8, 9], num_logits=1)]
    assert list(split_into_passes(feeds, 4)) == [
        [Feed(0, 10, [1, 2, 3, 4], 1)],
        [Feed(0, 14, [5], 1), Feed(1, 0, [6, 7, 8], 0)],
        [Feed(1, 3, [9], 1)],
    ]


@pytest.fixture
def gpu(monkeypatch):
    return Plugin(monkeypatch)


def test_a_gpus_cache_is_made_by_its_context_and_survives_growing(bundle, gpu):
    actual = logits_of(open_runner(bundle, device="GPU.1"), TOKENS, step=60)
    [properties] = gpu.compiled
    assert gpu.tensors > 4
    assert properties["KV_CACHE_PRECISION"] == "f16"
    assert "B580" in properties["CACHE_DIR"]
    assert ov.get_version()[:8] in properties["CACHE_DIR"]
    expected = logits_of(open_runner(bundle, device="cpu", kernels="stock"), TOKENS, step=60)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_gpus_cache_keeps_nothing_of_what_its_memory_held(bundle, gpu):
    """A kernel may weigh a page's unwritten end with zero, and zero times NaN is NaN."""
    runner = open_runner(bundle, device="GPU.1")
    for length in 5, 300:  # the first allocation, and a growth
        assert np.isfinite(logits_of(runner, TOKENS[:length])).all()
        assert runner.cache.tensors
        for cache in runner.cache.tensors.values():
            cache.copy_to(copy := ov.Tensor(ov.Type.f16, cache.get_shape()))
            assert np.isfinite(copy.data).all()


def test_on_a_gpu_a_fork_copies_its_page_and_an_early_exit_shares_the_cache(bundle, gpu):
    def logits_after_a_fork(runner):
        runner.forward([Feed(parent := runner.open(), 0, TOKENS[:50])])
        child = runner.fork(parent, 45)
        early = feed(runner.early_exit(1), child, 45, TOKENS[100:104])
        return [early, feed(runner, child, 45, TOKENS[60:64]), feed(runner, parent, 50, TOKENS[:4])]

    actual = logits_after_a_fork(open_runner(bundle, device="GPU.1"))
    expected = logits_after_a_fork(open_runner(bundle, device="cpu", kernels="stock"))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("export", "bound"), [({}, 1e-6), ({"weight_format": "int4"}, 1e-3)])
def test_native_kernels_follow_stock_kernels_and_ignore_the_thread_count(
    library, checkpoint, exported, export, bound
):
    folder = exported(checkpoint(), **export)
    native = logits_of(open_runner(folder, kernels="native", **FINE), TOKENS)
    assert mean_kl(logits_of(open_runner(folder, kernels="stock"), TOKENS), native) < bound
    single = open_runner(folder, kernels="native", threads=1, **FINE)
    np.testing.assert_array_equal(logits_of(single, TOKENS), native)
