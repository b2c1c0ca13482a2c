"""One conformance suite for every runner. Native kernels must pass it bit for bit."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from intel_spec.backends.paged.runner import split_into_passes
from intel_spec.decoding.runner import Feed
from support.checks import feed, logits_of, mean_kl, open_runner

TOKENS = np.random.default_rng(0).integers(3, 259, 420).tolist()
INT4 = {"weight_format": "int4"}
# Architecture, its config, export options and kernels.
CASES = {
    "llama-int8": ("llama", {}, {}, "native"),
    "llama-int8-sym": ("llama", {}, {"sym": True}, "native"),
    "llama-int4": ("llama", {}, INT4, "native"),
    "llama-int4-sym-32": ("llama", {}, INT4 | {"sym": True, "group_size": 32}, "native"),
    "llama-int4-width-72": ("llama", {"hidden_size": 72}, INT4, "native"),
    "mistral-window-8": ("mistral", {"sliding_window": 8}, {}, "native"),
    "qwen3": ("qwen3", {}, {}, "native"),
    "gpt2": ("gpt2", {}, {}, "native"),
    "stock-int8": ("llama", {}, {}, "stock"),
    "stock-fp32": ("llama", {}, {"weight_format": "fp32"}, "stock"),
    "stock-window-8": ("mistral", {"sliding_window": 8}, {}, "stock"),
}


class Case:
    def __init__(self, source, folder, export, kernels):
        self.source, self.folder, self.export, self.kernels = source, folder, export, kernels
        self.runner = open_runner(folder, kernels=kernels)

    def assert_same(self, actual, expected):
        if self.kernels == "native":
            np.testing.assert_array_equal(actual, expected)
        else:
            np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.fixture(scope="module", params=CASES)
def case(request, checkpoint, exported):
    model_type, config, export, kernels = CASES[request.param]
    if kernels == "native":
        request.getfixturevalue("library")
    source = checkpoint(model_type, **config)
    return Case(source, exported(source, **export), export, kernels)


@pytest.mark.parametrize("step", [1, 7])
def test_at_once_equals_stepwise(case, step):
    case.assert_same(logits_of(case.runner, TOKENS[:64], step), logits_of(case.runner, TOKENS[:64]))


def test_a_prompt_of_several_passes_equals_other_chunks(case):
    case.assert_same(logits_of(case.runner, TOKENS), logits_of(case.runner, TOKENS, step=50))


def test_rolled_back_equals_fresh(case):
    runner, slot = case.runner, case.runner.open()
    feed(runner, slot, 0, TOKENS[:30] + TOKENS[100:140])
    again = feed(runner, slot, 30, TOKENS[30:36])
    runner.release(slot)
    case.assert_same(again, logits_of(runner, TOKENS[:36])[30:])


def test_a_batch_equals_each_alone(case):
    runner, prompts = case.runner, [TOKENS[:3], TOKENS[10:27], TOKENS[100:360]]
    slots = [runner.open() for _ in prompts]
    runner.forward([Feed(slot, 0, each[:-2]) for slot, each in zip(slots, prompts, strict=True)])
    feeds = [
        Feed(slot, len(each) - 2, each[-2:], 2) for slot, each in zip(slots, prompts, strict=True)
    ]
    for slot, prompt, logits in zip(slots, prompts, runner.forward(feeds), strict=True):
        case.assert_same([logits.row(0), logits.row(1)], logits_of(runner, prompt)[-2:])
        runner.release(slot)


def test_one_thread_equals_two(case):
    single = open_runner(case.folder, kernels=case.kernels, ov_config={"INFERENCE_NUM_THREADS": 1})
    case.assert_same(logits_of(single, TOKENS[:70]), logits_of(case.runner, TOKENS[:70]))


@torch.no_grad()
def test_logits_stray_from_transformers_no_further_than_rounding_the_weights_does(case):
    model, tokens = AutoModelForCausalLM.from_pretrained(case.source), torch.tensor([TOKENS[:80]])
    expected = model(tokens).logits[0].numpy()
    levels = {"fp32": 2**16, "int8": 127, "int4": 7}[case.export.get("weight_format", "int8")]
    for weight in (each for each in model.parameters() if each.ndim == 2):
        step = weight.abs().amax(dim=1, keepdim=True) / levels
        weight.copy_((weight / step).round() * step)
    allowed = 1.5 * mean_kl(expected, model(tokens).logits[0].numpy())
    assert mean_kl(expected, logits_of(case.runner, TOKENS[:80])) < allowed


def test_native_kernels_follow_stock_kernels_on_the_same_ir(case):
    stock = logits_of(open_runner(case.folder, kernels="stock"), TOKENS[:80])
    bound = 1e-3 if case.export.get("weight_format") == "int4" else 1e-6
    assert mean_kl(stock, logits_of(case.runner, TOKENS[:80])) < bound


def test_the_cache_grows_on_demand_and_its_pages_are_reused(bundle):
    runner = open_runner(bundle)
    assert runner.pages.capacity == 0
    logits_of(runner, TOKENS, step=20)
    capacity = runner.pages.capacity
    assert 420 <= 32 * capacity < 2 * 420
    logits_of(runner, TOKENS)
    assert (runner.pages.capacity, runner.pages.pages_in_use) == (capacity, 0)


def test_only_the_rows_asked_for_get_logits(bundle):
    runner = open_runner(bundle)
    [logits] = runner.forward([Feed(runner.open(), 0, TOKENS, num_logits=2)])
    assert len(logits.values) == runner._request.get_output_tensor().shape[0] == 2


def test_passes_are_bounded_and_share_out_the_logits():
    feeds = [Feed(0, 10, [1, 2, 3, 4, 5], num_logits=2), Feed(1, 0, [6, 7, 8, 9], num_logits=1)]
    assert list(split_into_passes(feeds, 4)) == [
        [Feed(0, 10, [1, 2, 3, 4], 1)],
        [Feed(0, 14, [5], 1), Feed(1, 0, [6, 7, 8], 0)],
        [Feed(1, 3, [9], 1)],
    ]
