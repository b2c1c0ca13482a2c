"""What is particular to the paged runner. test_runners.py has what all runners share."""

import numpy as np
import openvino as ov
import pytest

from intel_spec.decoding.runner import Feed
from intel_spec.engines import dispatch
from intel_spec.engines.base.conformance import feed, logits_of
from intel_spec.engines.base.paged.runner import split_into_passes
from intel_spec.engines.openvino.paged import trees
from support.checks import FINE, mean_kl, open_runner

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


def test_a_kept_branch_is_read_again_by_a_fork_and_by_a_further_tree(bundle):
    runner = open_runner(bundle, kernels="stock")
    runner.forward([Feed(slot := runner.open(), 0, TOKENS[:20])])
    runner.forward([Feed(slot, 20, [TOKENS[20], 9, TOKENS[21]], 3, [-1, 0, 0])])
    runner.keep_path(slot, 21, [22])
    forked = feed(runner, runner.fork(slot, 22), 22, TOKENS[22:24])
    [tree] = runner.forward([Feed(slot, 22, [TOKENS[22], 9, TOKENS[23]], 3, [-1, 0, 0])])
    expected = logits_of(runner, TOKENS[:24])[22:]
    np.testing.assert_allclose([forked, [tree.row(0), tree.row(2)]], [expected] * 2, atol=0.01)


def test_a_device_that_ignores_a_trees_mask_checks_chains(bundle, monkeypatch, caplog):
    runner = open_runner(bundle, kernels="stock")
    dispatch._check_accelerator(runner, "gpu")
    assert runner.limits.trees
    monkeypatch.setattr(trees, "ancestors", lambda parents: np.ones([len(parents)] * 2, bool))
    dispatch._check_accelerator(runner, "gpu")
    assert (runner.limits.trees, "ignores the mask" in caplog.text) == (False, True)


@pytest.fixture
def hybrid(checkpoint, exported):
    return open_runner(exported(checkpoint("qwen3_5_text")), kernels="stock")


def test_a_hybrid_goes_back_to_any_guess_and_keeps_no_older_state(hybrid):
    hybrid.forward([Feed(slot := hybrid.open(), 0, TOKENS[:10], 1, None, 10)])
    for at in range(10, 100, 3):
        hybrid.forward([Feed(slot, at, TOKENS[at : at + 6], 6, None, at + 1)])
        assert [hybrid.resumable(slot, at + n) for n in range(7)] == [0, *range(at + 1, at + 7)]
    hybrid.release(slot)
    assert hybrid.tables.pages_in_use == 1  # the zeros


def test_a_hybrids_interrupted_pass_leaves_no_state(hybrid, monkeypatch):
    hybrid.forward([Feed(slot := hybrid.open(), 0, TOKENS[:10])])
    with monkeypatch.context() as patch:
        patch.setattr(ov.InferRequest, "infer", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            feed(hybrid, slot, 10, TOKENS[50:54])
    assert hybrid.resumable(slot, 14) == 10
    actual = feed(hybrid, slot, 10, TOKENS[10:14])
    hybrid.release(slot)
    assert hybrid.tables.pages_in_use == 1
    np.testing.assert_allclose(actual, logits_of(hybrid, TOKENS[:14])[10:], atol=0.01)


@pytest.mark.parametrize(("export", "bound"), [({}, 1e-6), ({"weight_format": "int4"}, 1e-3)])
def test_native_kernels_follow_stock_kernels_and_ignore_the_thread_count(
    library, checkpoint, exported, export, bound
):
    folder = exported(checkpoint(), **export)
    native = logits_of(open_runner(folder, kernels="native", **FINE), TOKENS)
    assert mean_kl(logits_of(open_runner(folder, kernels="stock"), TOKENS), native) < bound
    single = open_runner(folder, kernels="native", threads=1, **FINE)
    np.testing.assert_array_equal(logits_of(single, TOKENS), native)
